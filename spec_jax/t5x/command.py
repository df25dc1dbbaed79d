"""From what a T5X command binds to the settings of spec_jax's own run."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from spec_jax.data.sources import import_seqio_data
from spec_jax.errors import InputError
from spec_jax.limits import MAX_BATCH_SIZE, MAX_BEAMS, check_whole_number
from spec_jax.t5x import stand_ins
from spec_jax.t5x.beams import NO_SCORE
from spec_jax.t5x.sampling import MIN_TEMPERATURE
from spec_jax.t5x.stand_ins import Call

log = logging.getLogger(__name__)

REQUIRED: Any = object()
# The macros that the plug-in has too, each with its argument of `load`.
DRAFT_MACROS = {
    "DRAFT_CHECKPOINT_PATH": "draft",
    "DRAFT_DTYPE": "draft_dtype",
    "GAMMA": "gamma",
    "TREE": "tree",
    "VERIFIER": "verifier",
}
# The sizes in T5X's `T5Config`, each with its name in ours and T5X's default.
SIZES = {
    "vocab_size": ("vocab_size", REQUIRED),
    "emb_dim": ("width", 512),
    "num_heads": ("heads", 8),
    "head_dim": ("head_size", 64),
    "mlp_dim": ("mlp_width", 2048),
    "num_encoder_layers": ("encoder_layers", 6),
    "num_decoder_layers": ("decoder_layers", 6),
}
ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "silu", "swish": "silu"}
# For an argument that names a part of T5X, the parts that do only what T5X does by default.
USUAL_PARTS = {
    "merge_fn": ["t5x.infer.merge_chunks_to_file"],
    "train_state_initializer_cls": ["t5x.utils.TrainStateInitializer"],
    "checkpointer_cls": ["t5x.checkpoints.Checkpointer", "t5x.checkpoints.SaveBestCheckpointer"],
    "checkpoint_manager_cls": ["t5x.checkpoints.OrbaxCheckpointManagerInterface"],
}


class Arguments:
    """Those of one `Call`. Whatever is bound and is never taken will be refused."""

    def __init__(self, call: Call) -> None:
        self.call, self.left = call, dict(call.arguments)

    def take(self, argument: str, default: Any = REQUIRED) -> Any:
        if argument not in self.left and default is REQUIRED:
            raise InputError(f"{self.call.name}.{argument} has no value; bind it")
        return self.left.pop(argument, default)

    def allow(self, **usual: Any) -> None:
        """Takes those of these arguments that are bound to the value given, or to nothing."""
        for argument, value in usual.items():
            bound = self.left.get(argument)
            if bound == value or (not value and bound in (None, (), [], {})):
                self.left.pop(argument, None)

    def refusal(self, argument: str, reason: str = "") -> InputError:
        value = self.call.arguments.get(argument)
        return InputError(
            f"spec-jax cannot honour {self.call.name}.{argument} = {_shown(value)}; "
            + (reason or "remove the binding, or run T5X itself with the plug-in")
        )


class Command:
    """Works out the run that T5X would make.

    Args:
        bound: Returns what gin binds to a selector, which may have scopes.

    Attributes:
        settings: The keyword arguments for each `spec_jax.<name>`.
        calls: Those of T5X's classes and functions that the run uses, and that gin configures.
    """

    def __init__(self, bound: Callable[[str], dict[str, Any]]) -> None:
        self._bound = bound
        self._parts: list[Arguments] = []
        self.calls: list[Call] = []
        self.settings: dict[str, dict[str, Any]] = {"load": {}, "generate": {}, "data": {}}
        self.settings["infer"] = {"t5x_format": True}

        infer = self._open(stand_ins.INFER)
        if "dataset_cfg" not in infer.left:
            raise InputError("no run is configured; add --gin_file=t5x/configs/runs/infer.gin")
        self._read_output(infer)
        self._read_checkpoint(self._part(infer, "restore_checkpoint_cfg", stand_ins.RESTORE))
        model = self._part(infer, "model", stand_ins.MODEL)
        self._read_config(
            self._part(self._part(model, "module", stand_ins.NETWORK), "config", stand_ins.CONFIG)
        )
        self._read_dataset(self._part(infer, "dataset_cfg", stand_ins.DATASET))
        self._read_model(model)
        for part in self._parts:
            for argument, value in part.left.items():
                if _shown(value).strip("@") not in USUAL_PARTS.get(argument, ()):
                    raise part.refusal(argument)

    def _open(self, name: str, scope: Sequence[str] = ()) -> Arguments:
        """For what T5X calls by itself: its main function, and the methods of a model."""
        selector = "/".join([*scope, stand_ins.selector_of(name)])
        return self._use(Call(name, self._bound(selector), tuple(scope)))

    def _part(self, owner: Arguments, argument: str, *names: str) -> Arguments:
        """Takes an argument that must refer to one of `names`."""
        call = _as_call(owner.take(argument))
        if call is None or call.name not in names:
            raise owner.refusal(argument, f"it takes only {' or '.join(names)}")
        return self._use(call)

    def _use(self, call: Call) -> Arguments:
        self.calls.append(call)
        self._parts.append(Arguments(call))
        return self._parts[-1]

    def _read_output(self, infer: Arguments) -> None:
        run = self.settings["infer"]
        run |= {name: infer.take(name) for name in ("mode", "output_dir")}
        run |= {"shard_id": infer.take("shard_id", 0), "num_shards": infer.take("num_shards", 1)}
        run["file_extension"] = infer.take("file_extension", "jsonl")
        infer.allow(merge_chunked_results=True, output_vocab_feature_name="targets")
        if "write_fn" in infer.left:  # Otherwise gin never sees the call, and its bindings.
            write = self._part(infer, "write_fn", stand_ins.WRITE)
            run["output_ids"] = write.take("output_ids", False)
            fields = write.take("input_fields_to_include", None)
            if write.take("include_all_inputs", False):
                if fields is not None:
                    raise write.refusal("include_all_inputs", "input_fields_to_include is set too")
                fields = "all"
            self.settings["data"]["shown_features"] = fields

    def _read_checkpoint(self, restore: Arguments) -> None:
        if not isinstance(path := restore.take("path"), str):
            raise restore.refusal("path", "give one checkpoint")
        restore.allow(assignment_map=None, state_transformation_fns=())
        self.settings["load"]["target"] = path
        self.settings["infer"]["restore_dtype"] = restore.take("dtype", None)

    def _read_config(self, config: Arguments) -> None:
        architecture = {ours: config.take(name, usual) for name, (ours, usual) in SIZES.items()}
        activations = config.take("mlp_activations", ("relu",))
        first, *others = activations or [None]
        if first not in ACTIVATIONS or others not in ([], ["linear"]):
            reason = f"it takes one of {', '.join(ACTIVATIONS)}, alone or followed by 'linear'"
            raise config.refusal("mlp_activations", reason)
        tied = bool(config.take("logits_via_embedding", False))
        architecture |= {"activation": ACTIVATIONS[first], "gated": bool(others)}
        architecture |= {"tied": tied, "scale_logits": tied}
        config.allow(param_scan_axis=1)
        dtype = config.take("dtype", "float32")
        if (dtype := getattr(dtype, "__name__", dtype)) not in ("float32", "bfloat16"):
            raise config.refusal("dtype", "use 'float32' or 'bfloat16'")
        if dtype == "bfloat16":
            log.warning(
                "T5Config.dtype is bfloat16, and spec-jax does not round activations as T5X does. "
                "Two tokens that are nearly tied can come out the other way round. With %s, the "
                "two programs agree.",
                r"--gin.T5Config.dtype=\"float32\"",
            )
            # An accelerator then computes in bfloat16, and a CPU keeps the restored weights as
            # they are. JAX cannot be asked which this is before a pod's processes have joined.
            dtype = "auto"
        self.settings["load"] |= {"architecture": architecture, "dtype": dtype}

    def _read_dataset(self, dataset: Arguments) -> None:
        task = dataset.take("mixture_or_task_name")
        if isinstance(task, Call):
            dataset.left["mixture_or_task_name"] = task
            files = self._part(dataset, "mixture_or_task_name", stand_ins.FILE_TASK)
            names = ("paths", "file_type", "inputs_key", "targets_key", "features")
            task = import_seqio_data().task_of_files(
                *map(files.take, names), files.take("task_id", None)
            )
        lengths = dataset.take("task_feature_lengths")
        if not (isinstance(lengths, dict) and {"inputs", "targets"} <= lengths.keys()):
            raise dataset.refusal("task_feature_lengths", "give lengths for inputs and targets")
        self.settings["data"] |= {
            "task": task,
            "module": dataset.take("module", None),
            "split": dataset.take("split"),
            "use_cached": dataset.take("use_cached", False),
            "seed": dataset.take("seed", 0),
            "feature_lengths": lengths,
            "trim": True,
        }
        dataset.allow(runtime_preprocessors=None)
        rows = check_whole_number("DatasetConfig.batch_size", dataset.take("batch_size"), 1, 2**31)
        self.settings["infer"]["batch_size"] = min(rows, MAX_BATCH_SIZE)

    def _read_model(self, model: Arguments) -> None:
        vocabularies = model.take("input_vocabulary"), model.take("output_vocabulary")
        self.settings["data"]["vocabularies"] = vocabularies
        # seqio's own converter gives the model a task's tokens as they are.
        converter: Any = model.left.get("feature_converter_cls")
        if getattr(converter, "__name__", None) == "EncDecFeatureConverter":
            if converter(pack=False).bos_id:
                raise model.refusal("feature_converter_cls", "its bos_id must be 0")
            model.take("feature_converter_cls")
        model.allow(feature_converter_cls=None, default_decoder_params=None)
        if self.settings["infer"]["mode"] == "score":
            self._open(stand_ins.SCORE, model.call.scope).allow(return_intermediates=False)
            model.take("decode_fn", None)
            model.take("default_decoder_params", None)
        else:
            self._read_decoding(model)

    def _read_decoding(self, model: Arguments) -> None:
        usual = {"num_decodes": 1, "return_all_decodes": False}
        if "default_decoder_params" in model.left:
            given = self._part(model, "default_decoder_params", stand_ins.DECODER_PARAMS)
            usual = {name: given.take(name, value) for name, value in usual.items()}
        predict = self._open(stand_ins.PREDICT, model.call.scope)
        predict.allow(prompt_with_targets=False)
        count, returns_all = (
            value if (bound := predict.take(name, None)) is None else bound
            for name, value in usual.items()
        )
        check_whole_number("num_decodes", count, 1, MAX_BEAMS)
        self.settings["infer"]["all_decodes"] = count if returns_all else None

        if "decode_fn" in model.left:
            decode = self._part(model, "decode_fn", stand_ins.BEAM_SEARCH, stand_ins.SAMPLE)
        else:  # As with `write_fn`, gin binds nothing to the default.
            self._parts.append(decode := Arguments(Call(stand_ins.BEAM_SEARCH, {})))
        # The model passes these on to the function, so they take precedence over its bindings.
        if not isinstance(passed := predict.take("decoder_params", None) or {}, dict):
            raise predict.refusal("decoder_params", "give a dictionary")
        decode.call = Call(decode.call.name, {**decode.call.arguments, **passed}, decode.call.scope)
        decode.left |= passed

        length = self.settings["data"]["feature_lengths"]["targets"]
        check_whole_number("the length of targets", length, 1, 2**31)
        if decode.call.name == stand_ins.BEAM_SEARCH:
            self._read_beam_search(decode, length)
            self.settings["generate"]["num_beams"] = count
            sequences = count if returns_all else 1
        else:
            self._read_sampling(decode, length)
            # Greedy decodes are all the same, so one is enough.
            sequences = count if self.settings["generate"]["temperature"] else 1
        self.settings["generate"]["num_return_sequences"] = sequences

    def _read_beam_search(self, decode: Arguments, length: int) -> None:
        length = _at_most(decode, "max_decode_len", length)
        steps = _number(decode, "max_decode_step", -1)
        if (alpha := _number(decode, "alpha", 0.6)) < 0:
            raise decode.refusal("alpha", "T5X would stop before its first step; use 0 or more")
        decode.allow(min_log_prob=NO_SCORE)
        self.settings["generate"] |= {
            "beam_rules": "t5x",
            "length_penalty": alpha,
            "max_new_tokens": min(length, steps) if steps > 0 else length,
        }

    def _read_sampling(self, decode: Arguments, length: int) -> None:
        temperature = _number(decode, "temperature", 1.0)
        top_k, top_p = _number(decode, "topk", 1), _number(decode, "topp", 0.0)
        if top_k and top_p:
            raise decode.refusal("topp", "T5X takes only one of topk and topp, so bind topk = 0")
        hard_limit = decode.take("max_decode_steps_hard_limit", None)
        if decode.left.get("max_decode_steps") is not None and hard_limit is not None:
            decode.left["max_decode_steps"] = min(decode.left["max_decode_steps"], hard_limit)
        options: dict[str, Any] = {"temperature": 0.0}
        options["max_new_tokens"] = _at_most(decode, "max_decode_steps", length)
        if temperature > MIN_TEMPERATURE and top_k != 1:
            options |= {"temperature": temperature, "top_k": top_k or None, "top_p": top_p or None}
        decode.allow(state_callback_fn=None, logit_callback_fn=None)
        self.settings["generate"] |= options
        self.settings["infer"]["rescale_log_probs"] = bool(decode.take("rescale_log_probs", True))


def _number(owner: Arguments, argument: str, default: float) -> Any:
    if not isinstance(value := owner.take(argument, default), int | float):
        raise owner.refusal(argument, "give one number")
    return value


def _at_most(owner: Arguments, argument: str, length: int) -> int:
    """Takes a limit on the number of tokens, which is the targets' length unless it is bound."""
    value = owner.take(argument, None)
    name = f"{owner.call.name}.{argument}"
    return length if value is None else check_whole_number(name, value, 1, length)


def _as_call(value: Any) -> Call | None:
    """A reference without parentheses is the stand-in itself, which gives its `Call` on demand."""
    if callable(value) and value.__module__ == stand_ins.__name__:
        value = value()
    return value if isinstance(value, Call) else None


def _shown(value: Any) -> str:
    if call := _as_call(value):
        return f"@{call.name}"
    return f"@{value.__name__}" if hasattr(value, "__name__") else f"{value!r:.80}"
