"""Megatron launches, against Megatron's own argument checks and against bash."""

import io
import json
import shutil
import subprocess
from functools import reduce

import pytest
from helpers import DATA, summary

import simulator
from simulator.cli import main
from simulator.importers.megatron.launch import import_megatron
from simulator.importers.printing import yaml_text
from simulator.importers.shell.interpreter import read_script
from simulator.scenario.resolve.setup import prepare
from simulator.scenario.resolve.spelled_out import resolved_scenario

RECORDED = list(map(json.loads, (DATA / "megatron-arguments.jsonl").read_text().splitlines()))
SHAPE = "--num-layers 4 --hidden-size 256 --num-attention-heads 8 --vocab-size 1024"
FLAGS = f"{SHAPE} --seq-length 128 --max-position-embeddings 128 --micro-batch-size 1 --bf16"
LAUNCH = f"torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py {FLAGS}"
TP = "--tensor-model-parallel-size"


def at(scenario, key):
    return reduce(dict.get, key.split("."), scenario)


def imported(text, overrides=None, variables=None):
    return import_megatron(text, "run.sh", overrides, variables)


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["import", "megatron", *map(str, arguments)])
    return ended.value.code, *capsys.readouterr()


def test_flags_mean_what_they_mean_to_megatron():
    assert len(RECORDED) > 50
    for row in RECORDED:
        flags = " ".join(f"'{word}'" for word in row["flags"].split())
        found = imported(f"python train.py {flags}", {"cluster.gpus": row["gpus"]})
        settled = resolved_scenario(prepare(found.scenario, {"batch.global": 512}))
        settled["batch"] = found.scenario["batch"]  # which is too small for some pipelines
        assert {key: at(settled, key) for key in row["keys"]} == row["keys"], row["flags"]


def test_a_printed_script_runs_as_the_scenario_that_one_would_write(capsys, tmp_path):
    status, out, _ = command(capsys, DATA / "launch-llama.sh")
    (tmp_path / "job.yaml").write_text(out, encoding="utf-8")
    by_hand = {
        "model": "llama3.1-8b",
        "cluster": {"preset": "dgx-h100", "gpus": 32},
        "batch": {"global": 32, "seq_len": 8192},
        "parallel": {"tp": 2, "pp": 2, "zero": 1, "virtual_stages": 2},
    }
    ours, theirs = summary(tmp_path / "job.yaml"), summary(by_hand)
    assert status == 0
    for key in ("parameters", "step_time_s", "peak_memory_bytes"):
        assert ours[key] == theirs[key]
    (warning,) = ours["warnings"]
    assert "--manual-gc" in warning


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    "script",
    [
        "A=(--x 1 # it's one\n '--y 2'); A+=(z); launch ${A[@]} \"${A[@]}\" ${A[1]} ${#A[@]}",
        'A="--x \\\n 1"; A+=" --y"; A="$A 2"; launch $A "$A" \\\n last',
        "N=7; M=N; launch $((N / 2)) $(($N*(2+1))) $((-N % 4)) $((2**M))",
        'E=; launch ${U:-a} ${E:-b} ${E-c} ${U:=d} $U ${U:+e} "${V:-${U}f}"',
        "N=2; ((N *= 3)); let N=N+1; launch $N $(expr $N + 1)",
        'S=7b; if [ $S = 1b ]; then L=1; elif [[ "$S" == 7* && 2 -gt 1 ]]; then L=2; fi; launch $L',
        "S=B; case ${S,,} in a) L=1;; b|c) L=2;; *) L=3;; esac; launch $L",
        'A=x; [ -z "$A" ] && A=y; [ 1 -eq 2 ] || A+=z; launch $A',
        'f() { local N=$1; launch "$@" $N; }; f 3 "a b"',
        "cat >/dev/null <<END\nlaunch no\nEND\nlaunch yes 2>&1 | cat",
        'C="launch --a \'b c\'"; eval "$C"',
        "A=1; (A=2); launch $A",
    ],
)
def test_a_script_gives_the_words_that_bash_gives(script):
    shown = 'launch() { printf "%s\\n" "$@"; }\n'
    bash = subprocess.run([shutil.which("bash"), "-c", shown + script], capture_output=True)
    (call,) = [call for call in read_script(script, "", {}).calls if call.words[0] == "launch"]
    assert call.words[1:] == bash.stdout.decode().splitlines()


def test_nothing_is_executed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = f"touch a\nB=`touch b`\neval 'touch c' > d\n{LAUNCH} {TP} $(touch e; echo 2)"
    pattern = "--num-experts 2 --moe-layer-freq \"open('f', 'w')\""
    assert "is not run" in imported(script).gaps["parallel.tp"]
    with pytest.raises(simulator.ScenarioError, match="moe-layer-freq"):
        imported(f"{LAUNCH} {pattern}")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "text",
    [
        f"$ {LAUNCH}",
        LAUNCH.replace(" --", " \\ \n  --"),
        LAUNCH.replace(" --", "\n  --"),
        LAUNCH.replace("--num-layers 4", "--num-layers 9 --num_layers=4"),
        LAUNCH.replace("--bf16", "--load <the path> --bf16 --save <a folder>"),
        f"#SBATCH -N 2 --ntasks-per-node=8\nC='python train.py {FLAGS}'\nsrun -l sh -c \"$C\"",
        f"#SBATCH --nodes=2\n#SBATCH --gres=gpu:h100:8 --ntasks-per-node 1\nsrun launch {FLAGS}",
        f"#SBATCH --nodes 2\n{LAUNCH.replace('nnodes 2', 'nnodes $SLURM_NNODES')}",
        f"mpirun -np 16 python train.py {FLAGS}",
        f"deepspeed --num_nodes 2 --num_gpus 8 train.py {FLAGS}",
        f"if [ -f a ]; then {LAUNCH} --load a; else {LAUNCH}; fi",
    ],
    ids=range(11),
)
def test_the_same_launch_however_it_is_written(text):
    assert imported(text).scenario == imported(LAUNCH).scenario


@pytest.mark.parametrize(
    "template", ["MODEL_ARGS:\n{}\nMETRICS: [loss]", "{}", "megatron:\n{}"], ids=range(3)
)
@pytest.mark.parametrize("dashes", ["--", ""])
def test_a_yaml_of_flags_is_the_same_launch(template, dashes):
    pairs = [f"{flag} true".split()[:2] for flag in FLAGS.split("--")[1:]]
    pairs += [("swiglu", "false"), ("save", "${FOLDER}"), (TP[2:], "${TP:-1}")]
    text = template.format("\n".join(f"  {dashes}{name}: {value}" for name, value in pairs))
    assert imported(text, {"cluster.gpus": 16}).scenario == imported(LAUNCH).scenario


@pytest.mark.parametrize(
    ("before", "value", "why"),
    [
        ("", "$TP", "$TP is not set"),
        ("", "$((TP * 1))", "$TP is not set"),
        ("", "<degree>", "<degree> is a placeholder"),
        ("if [ -f big ]; then T=4; else T=2; fi", "$T", "depends on the `if` on line 1"),
        ("for T in $(ls); do :; done", "$T", "depends on the loop on line 1"),
    ],
)
def test_what_the_script_leaves_open_is_a_gap_that_set_fills(before, value, why, tmp_path):
    script = f"{before}\n{LAUNCH} {TP} {value}"
    assert why in imported(script).gaps["parallel.tp"]
    (tmp_path / "job.yaml").write_text(yaml_text(imported(script)), encoding="utf-8")
    with pytest.raises(simulator.ScenarioError, match=r"parallel\.tp: 'FILL_IN' is a gap"):
        simulator.run(tmp_path / "job.yaml")
    assert imported(script, {"parallel.tp": 2}).scenario == imported(f"{LAUNCH} {TP} 2").scenario


def test_variables_and_standard_input(capsys, monkeypatch):
    script = f"{LAUNCH} {TP} ${{1:-1}} --global-batch-size $((2 * N))"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(script.encode("utf-16"))))
    scenario = json.loads(command(capsys, "-", "--var", "1=4", "--var", "N=6", "--json")[1])
    assert [at(scenario, f"scenario.{key}") for key in ("parallel.tp", "batch.global")] == [4, 12]


def test_flags_that_we_do_not_model_are_listed_and_harmless_ones_are_not():
    found = imported(f"{LAUNCH} --lr $LR --cuda-graph-impl x --new --tee $ARGS\nsource env.sh")
    assert found.not_modelled == ["--cuda-graph-impl x", "--new"]
    assert "--lr ($LR is not set)" in found.ignored
    assert found.unresolved == ["line 2: source env.sh is not followed", "$ARGS is not set"]


def test_experts_and_latent_attention_give_deepseek_v3():
    flags = """--num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
    --vocab-size 129280 --swiglu --normalization RMSNorm --position-embedding-type rope --bf16
    --disable-bias-linear --untie-embeddings-and-output-weights --multi-latent-attention
    --q-lora-rank 1536 --kv-lora-rank 512 --qk-layernorm --num-experts 256 --moe-router-topk 8
    --moe-layer-freq "([0]*3+[1]*58)" --moe-ffn-hidden-size 2048 --moe-router-num-groups 8
    --moe-router-group-topk 4 --moe-shared-expert-intermediate-size 2048 --kv-channels 192
    --seq-length 4096 --micro-batch-size 1 --step-batch-size-schedule '0:16 1B:64'"""
    scenario = imported(f"python train.py {flags}", {"cluster.gpus": 8}).scenario
    preset = {"model": {"preset": "deepseek-v3", "mtp_layers": 0}}
    assert prepare(scenario).job.model == prepare(scenario, preset).job.model
    assert scenario["batch"]["global"] == 64


def test_a_layout_that_does_not_divide_is_printed_with_the_reason():
    (problem,) = imported(f"{LAUNCH} {TP} 8 --pipeline-model-parallel-size 4").problems
    assert "does not divide 16 GPUs" in problem


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("echo hello", "run.sh: holds no Megatron flags"),
        (f"\nA='open\n{LAUNCH}", "run.sh:2: ' is never closed"),
        (f"if true; then\n{LAUNCH}", "run.sh:1: the block has no fi"),
        (f"{LAUNCH} \\\n {TP} two", f"run.sh:2: {TP}: 'two' is not"),
        (f"{LAUNCH} {TP} 0", "out of range"),
        ("A=12345678\n" + "A=$A$A\n" * 40 + LAUNCH, "expands to over"),
        (f"f() {{ f; }}; f; {LAUNCH}", "nests over"),
    ],
    ids=range(7),
)
def test_a_faulty_script_is_refused(text, said, capsys, tmp_path):
    (tmp_path / "run.sh").write_text(text)
    status, out, err = command(capsys, tmp_path / "run.sh")
    assert (status, out) == (2, "") and said in err
