"""embed.py SCRIPT MODULE... OUTPUT.c: makes C arrays of the everyday jobs' script, and of a zip
archive of the report's modules."""

import io
import os
import sys
import zipfile

START = """import sys
if sys.version_info < (3, 9):
    sys.exit("stagefs: report needs Python 3.9 or newer; set STAGEFS_PYTHON to one")
from report.main import main
main()
"""

archive = io.BytesIO()
with zipfile.ZipFile(archive, "w") as packed:
    packed.writestr(zipfile.ZipInfo("__main__.py"), START)
    for path in sys.argv[2:-1]:
        with open(path, "rb") as module:
            packed.writestr(zipfile.ZipInfo("report/" + os.path.basename(path)), module.read())

numbers = ",".join(map(str, archive.getvalue()))
with open(sys.argv[1], "rb") as script:
    letters = ",".join(map(str, script.read()))
with open(sys.argv[-1], "w") as source:
    source.write('#include "bench/bench.h"\n'
                 f"const char jobs_script[] = {{{letters},0}};\n"
                 f"const unsigned char report_zip[] = {{{numbers}}};\n"
                 "const size_t report_zip_size = sizeof report_zip;\n")
