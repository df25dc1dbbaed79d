"""A head before training: the target's own layers, and near copies of their usual input."""

from collections.abc import Sequence

import jax
import numpy as np

from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.core.protocols import Model
from spec_jax.errors import InputError
from spec_jax.hardware.mesh import fetch
from spec_jax.limits import check_whole_number
from spec_jax.models.config import Config
from spec_jax.models.head_config import HeadConfig
from spec_jax.models.sizes import EMBEDDING
from spec_jax.runtime.scoring import read_answers
from spec_jax.training.batches import Batch, Pair
from spec_jax.training.settings import Training
from spec_jax.training.students import Tensors, Weights

OUTPUT = "decoder/logits_dense/kernel"
LEAST_SPREAD = 0.05  # So that a feature which was constant in the sample cannot blow up.


def design_head(training: Training, target: Config) -> HeadConfig:
    if not target.can_have_head:
        raise InputError(
            f"a head cannot be made for a model of the family {target.kind}; distil a draft instead"
        )
    depth, layers = target.decoder_layers, training.layers or 0
    if isinstance(layers, list | tuple):
        for layer in layers:
            check_whole_number("each of the target's layers", layer, 0, depth - 1)
        sources = tuple(layers)
    else:
        check_whole_number("layers", layers, 0, depth)
        sources = tuple(range(depth - int(layers), depth))  # type: ignore[arg-type]
    if (training.shortlist or 0) > target.vocab_size:
        raise InputError(f"the shortlist cannot exceed the vocabulary of {target.vocab_size}")
    taps = {depth // 4, _entry(sources, depth), depth - 1} if sources else {depth - 1}
    block, rank = training.block or 1, training.rank or 0
    return HeadConfig(target, sources, tuple(sorted(taps)), block, rank, training.shortlist)


def borrowed_tensors(config: HeadConfig, target: Checkpoint) -> Tensors:
    """In a form that gradients can pass through."""
    names = [EMBEDDING] if config.shortlist or config.target.tied else [EMBEDDING, OUTPUT]
    return {f"target/{name}": target.read(name).astype(np.float32) for name in names}


def new_head(
    config: HeadConfig,
    checkpoint: Checkpoint,
    target: Model,
    pairs: Sequence[Pair],
    sample: Batch,
    seed: int,
) -> Weights:
    width, shapes = config.target.width, config.parameter_shapes()
    tensors = {name: np.zeros(shape) for name, shape in shapes.items()}
    tensors |= {name: checkpoint.read(source) for name, source in config.inherited().items()}
    entry = config.taps.index(_entry(config.sources, config.target.decoder_layers))
    tensors["context/kernel"] = np.eye(len(config.taps) * width, width, -entry * width)
    tensors["confidence/weights"][-1] = 1
    if config.rank:
        random = np.random.default_rng(seed)
        tensors["previous/embedding"] = random.normal(size=shapes["previous/embedding"])
    tensors |= _usual_features(config, target, sample, entry)
    shortlist = {}
    if config.shortlist:
        ids = _commonest(pairs, config.shortlist, config.target.vocab_size)
        output = checkpoint.read(EMBEDDING).T if config.target.tied else checkpoint.read(OUTPUT)
        tensors["fixed/output/kernel"], shortlist = output[:, ids], {"shortlist": ids}
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    fixed = {name: tensors.pop(name) for name in shapes if name.startswith("fixed/")}
    return Weights(tensors, fixed | shortlist)


def _entry(sources: Sequence[int], depth: int) -> int:
    """The target's layer whose output the head's first layer, or else the logits, follow."""
    return max(sources[0] - 1, 0) if sources else depth - 1


def _usual_features(config: HeadConfig, target: Model, sample: Batch, entry: int) -> Tensors:
    """Hidden features differ in size a thousandfold, and are learned from far faster evened out."""
    read = jax.jit(lambda model, b: read_answers(model, b.prompts, b.answers).scores.hidden)
    hidden, live = fetch((read(target, sample), sample.answers.mask))
    taps = np.stack([hidden[tap][live] for tap in config.taps], 1)
    sizes = np.sqrt(np.mean(taps**2, -1, keepdims=True)) + 1e-6
    mean, spread = (taps / sizes).mean(0), (taps / sizes).std(0).clip(LEAST_SPREAD)
    size = np.median(sizes[:, entry])
    return {
        "fixed/taps/mean": mean.ravel(),
        "fixed/taps/spread": spread.ravel(),
        "fixed/stream/mean": size * mean[entry],
        "fixed/stream/spread": size * spread[entry],
    }


def _commonest(pairs: Sequence[Pair], count: int, vocab_size: int) -> np.ndarray:
    """Ties go to the prompts' tokens and then to low ids, which are a tokenizer's commonest."""
    in_prompts, in_answers = (
        np.bincount(np.concatenate(texts), minlength=vocab_size)
        for texts in zip(*pairs, strict=True)
    )
    return np.sort(np.lexsort((-in_prompts, -in_answers))[:count]).astype(np.int32)
