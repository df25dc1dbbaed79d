"""Describes what a release documents. To pin one: python -m tests.releases.surface > NAME.json"""

import dataclasses
import importlib
import inspect
import json
import pkgutil

import gin
from absl import flags

from spec_jax.cli.main import COMMANDS
from spec_jax.cli.path import SHIPPED

# What the docs and notebooks show, with the members that they show of each. "()" is a constructor.
NAMES = {
    "load": "()",
    "decode": "()",
    "draft_scan": "()",
    "verify_step": "()",
    "beam_search": "()",
    "Decoder": "generate results stream encode without_draft score",
    "Stream": "close",
    "Result": "text tokens finish_reason logprobs sources stats score sequences "
    "truncated lossy seed top_logprobs rounds cached_tokens unknown_characters",
    "text.rounds:Rounds": "for_terminal as_html as_svg",
    "speech.decoder:SpeechDecoder": "transcribe",
    "Transcript": "text language segments tokens stats duration error",
    "Segment": "start end text",
    "models.pretrained:Family": "()",
    "models.pretrained:TensorSource": "()",
    "models.pretrained:find_embeddings": "()",
    "models.pretrained:tensor_sources": "()",
    "models.pretrained:require": "()",
    "models.config:Config": "module parameter_shapes",
    "models.causal:CausalConfig": "has_encoder context_length",
    "models.seq2seq:Seq2SeqConfig": "has_encoder encoder_length context_length",
    "models.transformer:TransformerConfig": "",
    "models.layers:EncoderDecoderCache": "self_attention cross_attention",
    "models.families:MODULES": "",
    "Stats": "tokens rounds drafted accepted corrected tokens_per_round alpha",
    "Session": "() submit step cancel close",
    "Request": "()",
    "RowOptions": "()",
    "Update": "handle tokens logprobs sources status",
    "Status": "RUNNING STOP LENGTH NO_ROOM NOT_FINITE",
    "Output": "tokens lengths logprobs sources status rounds drafted",
    "Parts": "()",
    "BeamParts": "()",
    "TransformersRules": "()",
    "T5xRules": "()",
    "Settings": "() process_logits",
    "Sampler": "() greedy log_probs",
    "Tokens": "() window",
    "LinenModel": "() replace",
    "Model": "prefill score keep_path",
    "Prefill": "()",
    "Scores": "()",
    "Block": "tokens start mask positions",
    "Chain": "",  # The tests of the docs' examples build these two.
    "ModelGuesser": "",
    "Guesser": "init guess update",
    "Guess": "()",
    "Drafter": "gamma init propose update",
    "Round": "text budget settings noise vocab_size",
    "Noise": "for_draft generated",
    "Proposal": "()",
    "Outcome": "start proposal accepted hidden",
    "core.loop:start": "()",
    "core.loop:advance": "()",
    "notebook:pick_models": "()",
    "notebook:coloured": "()",
    "notebook:machine": "()",
    "notebook:histogram": "()",
    "notebook:row_flags": "()",
    "bench.experiment:Experiment": "()",
    "bench.experiment:run_experiment": "()",
    "bench.report:format_report": "()",
    "bench.report:plot_report": "()",
    "cli.main:main": "()",
}
CONFIGURABLES = ("load", "generate", "data", "infer", "train", "bench")


def parameters(function):
    """The kind and the default of each, in order. A default that is an object is only noted."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, str | float | int | tuple | None) else "optional"

    found = inspect.signature(function).parameters.values()
    return {each.name: f"{each.kind.name} {default(each.default)}" for each in found}


def resolve(name):
    return pkgutil.resolve_name(f"spec_jax.{name}" if ":" in name else f"spec_jax:{name}")


def describe(name, member):
    """The parameters of a function, constructor or method. A field or a property has none."""
    thing = resolve(name)
    if member == "()":
        return parameters(thing)
    if dataclasses.is_dataclass(thing) and member in thing.__dataclass_fields__:
        return {}
    found = getattr(thing, member)
    return parameters(found) if inspect.isfunction(found) else {}


def command_flags(command):
    values = flags.FlagValues()
    importlib.import_module(f"spec_jax.cli.{command}").define_flags(values)
    return {name: f"{values[name].flag_type()} {values[name].default!r}" for name in sorted(values)}


def bindings(name):
    importlib.import_module("spec_jax.cli.gin_files")
    wrapper = gin.get_configurable(f"spec_jax.{name}")
    return parameters(wrapper.__base__ if inspect.isclass(wrapper) else wrapper)


def surface():
    package = importlib.import_module("spec_jax")
    return {
        "exports": package.__all__,
        "names": {
            name: {member: describe(name, member) for member in members.split()}
            for name, members in NAMES.items()
        },
        "flags": {command: command_flags(command) for command in COMMANDS},
        "bindings": {name: bindings(name) for name in CONFIGURABLES},
        "gin files": sorted(
            str(path.relative_to(SHIPPED))
            for folder in ("gin", "configs")
            for path in (SHIPPED / folder).rglob("*.gin")
        ),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
