"""Keeps the spoiled weights from being saved or published, and the user's checkpoints from harm."""

import os
import re
import sys
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

from .ending import FOLDER, refuse_launch, scratch
from .overlay import Overlay
from .patches import Function, patch, skipped

# These are skipped whole, since their gathers and their time are no part of a step.
SAVERS = {
    "torch.distributed.checkpoint.state_dict_saver": "save save_state_dict",
    "transformers.trainer": "Trainer._save_checkpoint Trainer.save_model Trainer.init_hf_repo "
    "Trainer.push_to_hub",
    "transformers.modeling_utils": "PreTrainedModel.save_pretrained",
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase.save_pretrained",
    "transformers.utils.hub": "PushToHubMixin.push_to_hub",
    "peft.peft_model": "PeftModel.save_pretrained",
    "accelerate.accelerator": "Accelerator.save_state Accelerator.save_model",
    "deepspeed.runtime.engine": "DeepSpeedEngine.save_checkpoint DeepSpeedEngine.save_16bit_model",
    "megatron.training.checkpointing": "save_checkpoint",
    "torchtitan.components.checkpoint": "CheckpointManager.save",
    "torchtitan.components.checkpointer.base": "BaseCheckpointManager.save",
}
HUB_CHANGES = (
    "create_commit upload_file upload_folder upload_large_folder preupload_lfs_files create_branch "
    "create_tag delete_file delete_folder delete_repo super_squash_history"
)
_ONLY_A_CACHE = re.compile("cache|triton|inductor|extensions|hub|huggingface", re.IGNORECASE)
LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "mpirun", "srun"}
REMOVERS = {"rm", "mv", "unlink", "-delete", "--delete"}
COPIERS = {"cp", "ln", "tar", "rsync", "scp", "aws", "s5cmd", "gsutil", "gcloud", "azcopy"}
COPIERS |= {"rclone", "hf", "huggingface-cli"}


def guard() -> Overlay:
    """Put every guard in place. The caller seals the overlay when training starts."""
    overlay = Overlay(scratch("files"), [os.environ[FOLDER], "/proc", "/sys", *_caches()])
    overlay.install()
    for module, names in SAVERS.items():
        for name in names.split():
            patch(module, name, skipped)
    patch("torch.distributed.checkpoint.state_dict_saver", "async_save", _saved_already)
    for owner in ("HfApi.", ""):
        for name in HUB_CHANGES.split():
            patch("huggingface_hub.hf_api", owner + name, skipped)
        patch("huggingface_hub.hf_api", owner + "create_repo", _no_repository)
    _divert_native_writers(overlay)
    _watch_commands(overlay)
    return overlay


def _caches() -> list[str]:
    """List the folders of compilers and downloads, which other programs read."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = os.environ.get("HF_HOME") or os.path.join(cache, "huggingface")
    defaults = {
        "TRITON_CACHE_DIR": os.path.expanduser("~/.triton"),
        "TORCHINDUCTOR_CACHE_DIR": scratch("tmp"),
        "TORCH_EXTENSIONS_DIR": os.path.join(cache, "torch_extensions"),
        "HF_HUB_CACHE": os.path.join(hub, "hub"),
        "HF_DATASETS_CACHE": os.path.join(hub, "datasets"),
        "HF_MODULES_CACHE": os.path.join(hub, "modules"),
    }
    folders = []
    for name, default in defaults.items():
        folder = os.environ.get(name) or default
        if folder == default or _ONLY_A_CACHE.search(os.path.basename(os.path.realpath(folder))):
            folders.append(folder)
        elif not name.startswith("HF_"):  # such as /scratch, which may hold checkpoints too
            os.environ[name] = scratch("tmp")
    return folders


def _saved_already(*_: Any, **__: Any) -> "Future[None]":
    future: Future[None] = Future()
    future.set_result(None)
    vars(future).update(staging_completion=future, upload_completion=future)
    return future


def _no_repository(_: Function, *args: Any, **kwargs: Any) -> Any:
    names = (each for each in (*args, kwargs.get("repo_id")) if isinstance(each, str))
    return SimpleNamespace(repo_id=next(names, ""))


def _divert_native_writers(overlay: Overlay) -> None:
    """These open their files in C++ or Rust, where the overlay does not see them."""

    def divert(module: str, name: str, place: int, key: str, move: Function) -> None:
        def moved(target: Any) -> Any:
            return move(target) if isinstance(target, str | os.PathLike) else target

        def call(original: Function, *args: Any, **kwargs: Any) -> Any:
            given = [moved(each) if at == place else each for at, each in enumerate(args)]
            return original(*given, **{k: moved(v) if k == key else v for k, v in kwargs.items()})

        patch(module, name, call)

    def save(original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        opened = getattr(f, "name", None)  # the script may have opened a real file beforehand
        path = f if isinstance(f, str | os.PathLike) else opened
        return original(
            obj, overlay.shadow(path) if isinstance(path, str | os.PathLike) else f, *args, **kwargs
        )

    patch("torch.serialization", "save", save)
    patch("torch", "save", save)
    divert("torch.serialization", "load", 0, "f", overlay.readable)
    divert("torch", "load", 0, "f", overlay.readable)
    divert("torch.jit._script", "RecursiveScriptModule.save", 1, "f", overlay.shadow)
    divert("torch.export", "save", 1, "f", overlay.shadow)
    divert("safetensors", "serialize_file", 1, "filename", overlay.shadow)
    divert("safetensors.torch", "load_file", 0, "filename", overlay.readable)


def _watch_commands(overlay: Overlay) -> None:
    """Skip the commands that rotate or upload checkpoints, and refuse launchers."""

    def is_harmful(command: Any) -> bool:
        parts = command if isinstance(command, list | tuple) else [command]
        text = " ".join(map(os.fsdecode, parts))
        words = {os.path.basename(word) for word in re.split(r"[\s;&|()'\"]+", text)}
        if words & LAUNCHERS or re.search(r"^\S*deepspeed |accelerate launch", text):
            refuse_launch()
        return bool(words & REMOVERS or (overlay.sealed and words & COPIERS))

    def popen(original: Function, process: Any, args: Any, *more: Any, **kwargs: Any) -> Any:
        if is_harmful(args):
            args, kwargs = [sys.executable, "-IS", "-c", ""], kwargs | {"shell": False}
        return original(process, args, *more, **kwargs)

    patch("subprocess", "Popen.__init__", popen)
    patch("os", "system", lambda original, command: 0 if is_harmful(command) else original(command))
    for name in ("execv", "execve"):
        patch("os", name, refuse_launch)
    patch("torch.distributed.launcher.api", "launch_agent", refuse_launch)
    patch("torch.multiprocessing.spawn", "start_processes", refuse_launch)
