"""Awkward launch scripts: the degree that bash would pass, or a gap."""

import shutil
import subprocess

import pytest

import simulator
from simulator.importers.flags import read_launch
from simulator.importers.megatron.launch import import_megatron
from simulator.importers.shell.unknowns import Unresolved

TP = "--tensor-model-parallel-size"
FLAGS = "--num-layers 4 --hidden-size 256 --num-attention-heads 8 --micro-batch-size 1"
RUN = f"launch {FLAGS} {TP} $T"

# RUN launches with $T as the degree, ARGS with the flags in $A, and T starts as 1.
RESOLVED = {
    "for T in 4 2; do :; done; RUN": 2,
    "for i in a b; do T=$((T * 2)); done; RUN": 4,
    "for ((i = 0; i < 3; i++)); do ((T *= 2)); done; RUN": 8,
    "while ((T < 4)); do let T++; done; RUN": 4,
    "for T in 2 4; do break; done; RUN": 2,
    "f() { local T=4; }; f; RUN": 1,
    "f() { T=2; return; T=4; }; f; RUN": 2,
    'f() { T=$2; RUN; }; f "$NOT_SET" 4': 4,
    "T=4 true; RUN": 1,
    "L=(a b); i=0; while [ $i -lt ${#L[@]} ]; do ((T *= 2)); ((i++)); done; RUN": 4,
    'f() { while getopts "t:" o; do T=$OPTARG; done; }; f "$@"; RUN': 1,
    'while [ "$1" != "" ]; do T=$1; shift; done; for a in "$@"; do T=$a; done; RUN': 1,
    "IFS=$'\\n\\t'; T=2; RUN \\\n": 2,
    'D="$( cd "$( dirname "$0" )" &> /dev/null && pwd )"; if (( $# > 1 )); then :; fi; RUN': 1,
    "T=4 RUN": 1,
    "T=4 | cat; (T=4); T=4 & wait; RUN": 1,
    "set -- 2 4; shift; T=$1; RUN": 4,
    "unset T; : ${T:=2}; RUN": 2,
    "RUN; exit; T=4; RUN": 1,
    "[ -d /none ] && { T=4; exit; }; RUN": 1,
    "cat <<-'END' >/dev/null\n\tT=4\n\tEND\nRUN": 1,
    'cat <<END >/dev/null\n{"a": $T, "b": "it\'s"}\nEND\n\nRUN': 1,
    "true | cat | cat\nT=2 >/dev/null\nRUN": 2,
    "true | cat | cat\nif true; then T=2 >/dev/null; fi\nRUN": 2,
    "true\n\\\nT=2\nRUN": 2,
    "D=$T$T/a-$T.b; T=${#D}; RUN": 8,
    "echo é ü; T=2 # é\nRUN": 2,
    "trap 'T=4' EXIT; RUN": 1,
    "source /none/bin/activate; RUN": 1,
    "[[ a =~ ^(a|b)$ ]] && echo; T=2; RUN": 2,
    f"A='{TP} 2'; [ -d / ] && A+=' --x'; ARGS": 2,
    f'A="{TP} 2"; [ -d / ] && A="$A --x"; A="$A --y"; ARGS': 2,
    "export U=2; bash -c 'T=${T:-$U}; RUN'": 2,
}
GAPS = [
    "for T in 2 4 8; do RUN; done",
    "for T in {2..4}; do :; done; RUN",
    "for T in *; do :; done; RUN",
    "while [ -f a ]; do RUN; T=2; done",
    "f() { [ -f a ] && return; T=2; }; f; RUN",
    "[ -f a ] && f() { T=2; }; f; RUN",
    "f() { T=2; }; $(echo f); RUN",
    "read -r X T < a; RUN",
    "printf -v T %d 2; RUN",
    "mapfile T < a; RUN",
    "getopts a T; RUN",
    "declare -n R=T; R=2; RUN",
    "declare -i T; T=1+1; RUN",
    "source settings.sh; RUN",
    "source models/mamba.sh; RUN",
    "while [ $T -lt $1 ]; do ((T++)); done; RUN",
    "source settings.sh; T=${TP:-2}; RUN",
    'eval "$(cat settings)"; RUN',
    "trap 'T=2' DEBUG; T=1; RUN",
    "IFS=1; T=212; RUN",
    ": $((X = 1, T = 2)); RUN",
    "T=$((010)); RUN",
    "shopt -s lastpipe; true | T=2; RUN",
    "if [ -f a ]; then ) T=2; fi\nRUN",
    "coproc C { T=2; }\nRUN",
    f"A=; while read X; do A+=' {TP} 2'; done; ARGS",
    f"A='{TP} 2'; source settings.sh; ARGS",
    f"A='{TP} 1 {TP} 2'; [ -f a ] && A+=' {TP} 1'; ARGS",
    f"X=$(cat a); A=${{X:+{TP} 2}}; ARGS",
]


def script(template):
    return "T=1\n" + template.replace("RUN", RUN).replace("ARGS", f"launch {FLAGS} $A")


def degree(text, variables=None):
    return read_launch(text, "run.sh", variables or {}).flags.whole(TP[2:], 1)


@pytest.mark.parametrize("template", RESOLVED, ids=range(len(RESOLVED)))
def test_what_is_followed_gives_the_degree_that_bash_passes(template):
    text = script(template)
    assert degree(text) == degree(text.replace("\n", "\r\n")) == RESOLVED[template]
    if bash := shutil.which("bash"):
        shown = 'launch() { echo "$@"; }; export -f launch\n'
        words = subprocess.run([bash, "-c", shown + text], capture_output=True).stdout.split()
        assert int(words[words.index(TP.encode()) + 1]) == RESOLVED[template]


@pytest.mark.parametrize("template", GAPS, ids=range(len(GAPS)))
def test_what_is_not_followed_is_a_gap(template):
    with pytest.raises(Unresolved):
        degree(script(template))


def test_a_given_variable_outlasts_a_file_that_is_not_read():
    assert degree(script("source settings.sh; T=${TP:-2}; RUN"), {"TP": "4"}) == 4


def test_options_are_parsed_from_given_arguments_and_skipped_without_any():
    loop = "while [[ $# -gt 0 ]]; do case $1 in --tp) T=$2; shift 2;; *) shift;; esac; done; RUN"
    assert degree(script(loop)) == 1
    assert degree(script(loop), {"1": "-v", "2": "--tp", "3": "4"}) == 4


@pytest.mark.parametrize("guard", ['if [ -z "$DATA" ]; then exit 1; fi', '[ -n "$DATA" ] || exit'])
def test_a_check_for_a_variable_that_was_not_given_does_not_hide_the_launch(guard):
    assert degree(script(f"main() {{ {guard}; T=2; RUN; }}; main")) == 2


def test_a_launch_has_its_command_and_the_environment_that_it_sees():
    launch = read_launch(f"A=1; export B=2; C=3 true; D=4 env E=5 megatron sft {FLAGS}", "", {})
    assert launch.command == ["megatron", "sft"]
    assert launch.environment == {"B": "2", "D": "4", "E": "5"}


@pytest.mark.parametrize(
    "nodes", ["--nodes=HOW_MANY", "--nodes <how many>", "-N {{nodes}}", "--nodes=$N", "--nodes=2-4"]
)
def test_a_placeholder_for_slurm_is_a_gap(nodes):
    text = f"#SBATCH {nodes}\n#SBATCH --ntasks-per-node=8\nsrun python train.py {FLAGS}"
    assert "cluster.gpus" in import_megatron(text, "run.sh", None, None).gaps


@pytest.mark.parametrize(
    "text",
    ["( " * 500 + ":" + " )" * 500, "A=A; : $((A))", "while :; do A=$A$A.; A=$A$A; done"],
    ids=range(3),
)
def test_a_script_without_bounds_is_refused(text):
    with pytest.raises(simulator.ScenarioError, match=r"nests over|expands to over"):
        read_launch(f"A=1; {text}\n{RUN}", "run.sh", {})
