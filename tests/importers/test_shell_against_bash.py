"""Scripts of harmless built-ins: each value that we read is bash's or a gap, never another.

For a longer search: PYTHONPATH=. python tests/importers/test_shell_against_bash.py 3000
On those 3,000 scripts the reader resolved 63% of the values, and none differed from bash 5.2's.
"""

import random
import re
import shutil
import subprocess
import sys
import tempfile

import pytest

from simulator.importers.shell.interpreter import read_script
from simulator.importers.shell.unknowns import MARK

BASH = shutil.which("bash")
# @V stands for a variable, @N a number, @X a value, @T a test and @S statements.
VALUES = [
    "@N",
    "@N",
    "$@V",
    '"${@V}"',
    "$((@V + @N))",
    "$((@N * $@V % 7))",
    "${U:-@N}",
    "${@V:-@N}",
]
VALUES += ["${L[1]:-@N}", "${#L[@]}", "'@N'", "$(echo @N)", "${1:-@N}", "$((@V++))", "$((-@N**2))"]
VALUES += ["${E:=@N}", "${E:+@N}", "${@V:+@N}", "$#", "@N$@V"]
TESTS = ["true", "false", "[ $@V -gt @N ]", '[ "$@V" = @N ]', "[[ $@V == @N* ]]", "((@V < @N))"]
TESTS += ["[ -d / ]", "[ -f /none ]", '[ -z "$E" ]', "! [ $@V == @N ]", "[ -n $E ]", "((@V--))"]
TESTS += ['[[ $@V != "*" && @N -le $@V ]]', "[ $@V = '*' -o -d / ]", "true | false"]
SIMPLE = ["@V=@X"] * 12 + [
    *("@V=@X @V=@X", "@V=@X true", "@V=@X :", "@V=@X | true", "true | @V=@X", "@V=@X & wait"),
    *("export @V=@X @V=@X", "declare @V=@X", "typeset -i @V=@N+1", "((@V += @N))", "((@V++))"),
    *("let @V=@V*2 @V++", "((@V = @N, @V = @N))", "read @V <<< @N", "printf -v @V %s @N"),
    *("eval '@V=@X'", 'eval "@V=$@V"', "eval $(echo @V=@N)", "unset E", "E=", ": ${E:=@N}"),
    *("L=(@X @X)", "L+=(@X)", "L[1]=@X", "L[5]=@N", "L=({1..3})", "L=(/de*)", "unset 'L[0]'"),
    *("mapfile -t L <<< @N", "set -- @X @X", "shift", "getopts 1 @V -1", "@V+=@N", "L=@N"),
    *("source /dev/stdin <<< @V=@N", "IFS=1; L=($@V); unset IFS", "@V=@N # @V=9", "@V=\\\n@N"),
    *(": <<END\n@V=9 ${E:=@N}\nEND\n:", ": | : | :\n@V=@N >/dev/null", "@T && @V=@X"),
    *("@T || @V=@X", "@T && @V=@X || @V=@X", "command export @V=@N", 'L=("${L[@]}" "$@")'),
]
RARE = ["declare -n R=@V; R=@N", "trap '@V=@N' DEBUG", "unset @V; @V=@N", "@T && exit"]
BLOCKS = [
    *("if @T; then @S; fi", "if @T\nthen\n@S\nelif @T; then @S; else @S; fi", "( @S )", "{ @S; }"),
    *("for @V in @N @X; do @S; done", "for I in 1 2 3; do @S; @T && break; @S; done"),
    *("for I in {1..2}; do @T && continue; @S; done", "{ @S; } | true", "@T && { @S; }"),
    *("for ((@I = 0; @I < 2; @I++)); do @S; done", "while read @V; do @S; done <<< @N"),
    *("@I=0; until [ $@I = 2 ]; do @S; ((@I++)); done", "{ @S; } & wait"),
    *("case $@V in 1|2) @S;; 3) @S;& 4*) @S;;& *) @S;; esac", "@F() { @S; }; @F @X"),
    *("@F() { local @V=@X; @S; @T && return; @S; }; @F @N @X", "@F() { @S; }; @V=@N @F"),
    "for I in 1 2; do for J in 1 2; do @S; @T && break 2; done; @S; done",
]


def statements(rng, depth):
    lines = []
    for _ in range(rng.randint(1, 2 if depth else 6)):
        is_block = depth < 2 and rng.random() < 0.3
        forms = BLOCKS if is_block else RARE if rng.random() < 0.02 else SIMPLE
        lines.append(filled(rng, rng.choice(forms), depth))
    return rng.choice(["\n", "; "] if "#" not in "".join(lines) else ["\n"]).join(lines) + "\n:"


def filled(rng, form, depth):
    parts = {
        "V": lambda: rng.choice("ABC"),
        "N": lambda: str(rng.randint(1, 5)),
        "X": lambda: filled(rng, rng.choice(VALUES), depth),
        "T": lambda: filled(rng, rng.choice(TESTS), depth),
        "S": lambda: statements(rng, depth + 1),
        "I": lambda: f"i{depth}",
        "F": lambda: f"f{depth}",
    }
    return re.sub("@([A-Z])", lambda found: parts[found[1]](), form)


def compare(seeds):
    """Return the scripts that we read wrongly, and how many of how many values we resolved."""
    start = "A=1 B=2 C=3 E=; L=(4 5); set -- 6\n"
    show = 'launch "$A" "$B" "$C" "${L[*]}" "${#L[@]}"'
    scripts = [f"{start}{statements(random.Random(seed), 0)}\n{show}\n" for seed in seeds]
    runner = 'launch() { printf "%s," "$@"; }\n' + "".join(
        f"(\n{script}) 2>&1 </dev/null; echo @@\n" for script in scripts
    )
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/run.sh", "w") as file:
            file.write(runner)
        ran = subprocess.run([BASH, "run.sh"], capture_output=True, text=True, cwd=folder, env={})
    wrong, resolved, total = [], 0, 0
    for script, output in zip(scripts, ran.stdout.split("@@\n")[:-1], strict=True):
        if not output or "run.sh" in output:  # it exited, or bash found a fault in it
            continue
        calls = [c.words[1:] for c in read_script(script, "", {}).calls if c.words[0] == "launch"]
        theirs = output.split(",")[:-1]
        known = [pair for pair in zip(calls[0] if calls else [], theirs) if MARK not in pair[0]]
        if len(calls) != 1 or any(ours != bash for ours, bash in known):
            wrong.append((script, known))
        resolved, total = resolved + len(known), total + len(theirs)
    return wrong, resolved, total


@pytest.mark.skipif(not BASH, reason="needs bash")
def test_each_value_is_the_one_that_bash_gives_or_a_gap():
    wrong, resolved, total = compare(range(150))
    assert wrong == []
    assert total > 600 and resolved > 0.6 * total


if __name__ == "__main__":
    wrong, resolved, total = compare(range(int(sys.argv[1])))
    for script, known in sorted(wrong, key=lambda found: len(found[0]))[:8]:
        print(script, known, end="\n\n")
    print(f"{len(wrong)} scripts wrong; {resolved} of {total} values resolved")
