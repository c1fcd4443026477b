"""embed.py MODULE... OUTPUT.c: zips the report's modules into a C array, for cli/report.c."""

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
    for path in sys.argv[1:-1]:
        with open(path, "rb") as module:
            packed.writestr(zipfile.ZipInfo("report/" + os.path.basename(path)), module.read())

numbers = ",".join(map(str, archive.getvalue()))
with open(sys.argv[-1], "w") as source:
    source.write('#include "bench/bench.h"\n'
                 f"const unsigned char report_zip[] = {{{numbers}}};\n"
                 "const size_t report_zip_size = sizeof report_zip;\n")
