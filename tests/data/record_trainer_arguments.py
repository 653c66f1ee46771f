"""Record the arguments of the fine-tuning tools, with their defaults, in trainer_arguments.json.

    pip install --no-deps --target NEW transformers trl peft accelerate axolotl llamafactory
    pip install --no-deps --target OLD trl==0.24.0
    python tests/data/record_trainer_arguments.py OLD NEW

TRL 0.24 is there for PPO, which later releases lack. The classes are read from the source, because
the packages' requirements conflict. A default that is not a literal is recorded as null.
"""

import ast
import json
import sys
from pathlib import Path

_AXOLOTL = "axolotl/utils/schemas/"
_TRL = ["trl/trainer/base_config.py", "trl/trainer/model_config.py"]
# Each table's files. A file may be followed by the one class to read, and the prefix of its keys.
SOURCES = {
    "trainer": ["transformers/training_args.py TrainingArguments"],
    "trl.sft": [*_TRL, "trl/trainer/sft_config.py"],
    "trl.dpo": [*_TRL, "trl/trainer/dpo_config.py"],
    "trl.grpo": [*_TRL, "trl/trainer/grpo_config.py"],
    "trl.distillation": [*_TRL, "trl/trainer/distillation_config.py"],
    "trl.gkd": [*_TRL, "trl/trainer/sft_config.py", "trl/experimental/gkd/gkd_config.py"],
    "trl.ppo": ["trl/trainer/utils.py OnPolicyConfig", "trl/trainer/ppo_config.py"],
    "peft": ["peft/tuners/lora/config.py LoraConfig"],
    "accelerate": ["accelerate/commands/config/config_args.py ClusterConfig"],
    "axolotl": [
        f"{_AXOLOTL}config.py AxolotlInputConfig",
        f"{_AXOLOTL}training.py HyperparametersConfig",
        f"{_AXOLOTL}model.py ModelInputConfig",
        f"{_AXOLOTL}peft.py LoraConfig",
        f"{_AXOLOTL}trl.py TRLConfig trl.",
        f"{_AXOLOTL}vllm.py VllmConfig vllm.",
        f"{_AXOLOTL}fsdp.py FSDPConfig fsdp_config.",
        "axolotl/integrations/liger/args.py",
        "axolotl/integrations/cut_cross_entropy/args.py",
    ],
    "llamafactory": [
        f"llamafactory/hparams/{name}_args.py"
        for name in ("data", "model", "finetuning", "generating", "training")
    ],
}


def default_of(value):
    if isinstance(value, ast.Call):
        given = [each.value for each in value.keywords if each.arg == "default"] + value.args
        value = given[0] if given else None
    try:
        return ast.literal_eval(value)
    except ValueError:
        return None


def arguments(path, name=None, prefix=""):
    classes = [each for each in ast.parse(path.read_text()).body if isinstance(each, ast.ClassDef)]
    return {
        prefix + line.target.id: default_of(line.value)
        for each in classes
        if name in (None, each.name)
        for line in each.body
        if isinstance(line, ast.AnnAssign)
    }


def main(old, *folders):
    record = {}
    for table, sources in SOURCES.items():
        for path, *rest in map(str.split, sources):
            places = [Path(each, path) for each in ([old] if table == "trl.ppo" else folders)]
            found = next(each for each in places if each.exists())
            record.setdefault(table, {}).update(arguments(found, *rest))
    lines = [f"{json.dumps(table)}: {json.dumps(found)}" for table, found in record.items()]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    Path(__file__).with_name("trainer_arguments.json").write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
