"""The manual pages and the bash completion agree with the program."""

import re

import pytest

from harness import SOURCE, need, populate, run, stagefs

pytestmark = [pytest.mark.once, pytest.mark.unsanitized]

PAGES = SOURCE / "packaging/man"
BASH_COMPLETION = "/usr/share/bash-completion/bash_completion"


def commands():
    return re.findall(r"^  ([a-z]+) ", stagefs("--help").stdout, re.M)


def options_in_help(command):
    text = stagefs(command, "--help").stdout
    return set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", text, re.M)) - {"--help"}


def sections():
    parts = re.split(r"^##? ([A-Z ]+$|[a-z]+)", (PAGES / "stagefs.1.scd").read_text(), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2]))


def options_described(section):
    terms = re.findall(r"^(\*-.*)\n\t", section, re.M)
    return set(re.findall(r"\*(--[a-z-]+)", " ".join(terms)))


def test_the_manual_has_every_command_and_no_other():
    assert {name for name in sections() if name.islower()} == set(commands())


def test_the_manual_has_every_option_under_its_command_and_no_other():
    manual, described, real = sections(), {}, {}
    for command in commands():
        text = manual.get(command, "")
        if re.search(r"Takes\s+the\s+MOUNT\s+OPTIONS", text):
            text += manual["MOUNT OPTIONS"]
        described[command], real[command] = options_described(text), options_in_help(command)
    assert "--cache-size" in real["mount"]
    assert described == real


def test_the_manual_has_every_variable():
    sources = [path for layer in ("cli", "fs", "stage", "util")
               for path in (SOURCE / layer).rglob("*.c")]
    names = {name for path in sources
             for name in re.findall(r'"((?:STAGEFS|AWS)_[A-Z0-9_]+)"', path.read_text())}
    assert "STAGEFS_CONFIG" in names
    assert {name for name in names if f"*{name}*" not in sections()["ENVIRONMENT"]} == set()


def test_the_rules_page_has_every_word_and_profile_and_a_valid_example(work):
    page = (PAGES / "stagefs-rules.5.scd").read_text()
    words = re.findall(r'\{"([a-z=-]+)", PART_', (SOURCE / "rules/line.c").read_text())
    profiles = [path.stem for path in (SOURCE / "rules/profiles").iterdir()]
    assert "hold" in words and "swift" in profiles
    assert [name for name in words + profiles if f"*{name}*" not in page] == []
    (work / "rules").write_text(page.split("```")[1])
    assert "marker" in stagefs("rules", "--rules", "rules", "done files/x").stdout


@pytest.mark.parametrize("page", sorted(path.name for path in PAGES.iterdir()))
def test_a_page_renders_without_warnings(page):
    roff = run(need("scdoc"), input=(PAGES / page).read_text()).stdout
    shown = run(need("groff", "groff-base"), "-man", "-ww", "-Tutf8", "-P-cbou", input=roff)
    assert shown.stderr == ""
    assert "SEE ALSO" in shown.stdout


def complete(line, script=SOURCE / "packaging/completion.bash"):
    """What bash offers at the end of `line`, which it splits at "=" too."""
    words = re.findall(r"=|[^ =]+", line) + [""] * line.endswith(" ")
    driver = f"""
        . {BASH_COMPLETION} && . "$1" || exit
        COMP_LINE=$2 COMP_POINT=${{#2}} COMP_WORDS=("${{@:3}}") COMP_CWORD=$(($# - 3))
        _stagefs
        printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    return set(run("bash", "-c", driver, "bash", script, line, *words).stdout.splitlines()) - {""}


@pytest.mark.parametrize("line, offered", [
    ("stagefs sta", {"status"}),
    ("stagefs help pen", {"pending"}),
    ("stagefs status --pro", {"--prometheus"}),
    ("stagefs mount --io ", {"auto", "daemon", "passthrough"}),
    ("stagefs mount --io=p", {"passthrough"}),
    ("stagefs set --log s", {"stderr", "syslog"}),
    ("stagefs mount --state in", {"inputs"}),
    ("stagefs mount --rules in", {"inputs", "in.rules"}),
    ("stagefs mount --user nobo", {"nobody"}),
    ("stagefs mount --ttl ", set()),
    ("stagefs sync --timeout 1s inp", {"inputs"}),
    ("stagefs exec -- sha256s", {"sha256sum"}),
])
def test_completion(work, line, offered):
    populate(work, {"inputs": None, "in.rules": ""})
    assert complete(line) == offered


def test_completion_offers_every_command_and_option():
    assert complete("stagefs ") >= set(commands())
    for command in commands():
        assert complete(f"stagefs {command} --") - {"--help"} == options_in_help(command)


def test_completion_offers_mount_points_as_text(mount, work):
    point = mount(at=work / "a $(touch ran)").point
    assert complete(f"stagefs umount {work}/") == {str(point)}
    assert not (work / "ran").exists()
