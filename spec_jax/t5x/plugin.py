"""Makes an unmodified `t5x.infer` or `t5x.eval` speculative. gin/t5x_plugin.gin wires it in.

The model's parameters gain one entry. T5X sees a scalar there, to be replicated, and after each
restore that entry holds the draft. The model's own `predict_batch_with_aux` still runs, so that its
gin bindings apply, but with our decoding function; XLA drops the encoder pass that goes unused.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax
import gin
import jax
import jax.numpy as jnp
from absl import logging
from flax.linen.partitioning import AxisMetadata
from t5x import checkpoints, decoding, models, utils

from spec_jax.core.loop import Parts
from spec_jax.data.vocabulary import SeqioTokenizer
from spec_jax.errors import InputError
from spec_jax.hardware.choice import backend_of
from spec_jax.limits import check_gamma, check_tree
from spec_jax.loading.drafts import open_draft
from spec_jax.loading.rules import choose_verifier
from spec_jax.t5x import beams, sampling
from spec_jax.t5x.residents import make_residents, make_target

ENTRY = "spec_jax"
STAND_INS: dict[Any, Callable[..., sampling.Decodes]] = {
    decoding.temperature_sample: sampling.temperature_sample,
    decoding.beam_search: beams.beam_search,
}


@dataclasses.dataclass
class _CheckedInference:
    """Takes the place of `utils.get_infer_fn`, through which every T5X job gets its predictions.

    T5X has no hook that sees them on the host, which is where an error must be raised.
    """

    get_infer_fn: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        infer_fn = self.get_infer_fn(*args, **kwargs)

        def checked(*args: Any, **kwargs: Any) -> Any:
            sampling.check_predictions(results := infer_fn(*args, **kwargs))
            return results

        return checked


def speculative(
    model: Any, gamma: int | str = "auto", tree: int | None = None, verifier: str = "auto"
) -> Any:
    """A copy of `model`, of a subclass that predicts speculatively."""
    if not isinstance(model, models.EncoderDecoderModel):
        raise InputError(f"the plug-in needs an EncoderDecoderModel, not {type(model).__name__}")
    check_gamma(gamma)
    check_tree(tree)
    rule = choose_verifier(verifier, for_tree=tree is not None)
    original, bound = _unwrap(model._decode_fn)
    if original not in STAND_INS:
        raise InputError(f"the plug-in replaces temperature_sample or beam_search, not {original}")
    if not isinstance(utils.get_infer_fn, _CheckedInference):
        utils.get_infer_fn = _CheckedInference(utils.get_infer_fn)

    class Speculative(type(model)):  # type: ignore[misc]
        def get_initial_variables(self, *args: Any, **kwargs: Any) -> Any:
            variables = flax.core.unfreeze(model.get_initial_variables(*args, **kwargs))
            variables["params"][ENTRY] = jnp.zeros(())
            variables["params_axes"][f"{ENTRY}_axes"] = AxisMetadata(names=())
            return flax.core.freeze(variables)

        def predict_batch_with_aux(
            self, params: Any, batch: Any, rng: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            params, residents = flax.core.pop(params, ENTRY)
            target = make_target(params, residents, model.module.config)
            parts = Parts(target, residents.draft.drafter(target, gamma, tree), rule)
            counts = {}

            def decode(
                inputs: Any, cache: Any, tokens_to_logits: Any, cache_offset: int, **given: Any
            ) -> Any:
                _advise(
                    len(inputs) * given["num_decodes"], backend_of(target).traits.drafting_batch
                )
                decodes = STAND_INS[original](
                    parts, batch["encoder_input_tokens"], inputs, **bound | given
                )
                counts.update(decodes.counts)
                return decodes.tokens, decodes.scores

            stock = copy.copy(model)
            stock._decode_fn = decode
            tokens, aux = stock.predict_batch_with_aux(params, batch, rng, *args, **kwargs)
            best_only = tokens.ndim == 2
            return tokens, aux | jax.tree.map(lambda x: x[:, -1] if best_only else x, counts)

    result = copy.copy(model)
    result.__class__ = Speculative
    return result


def checkpoint_manager(
    draft: str,
    model: Any,
    draft_dtype: str = "auto",
    base: Any = checkpoints.OrbaxCheckpointManagerInterface,
) -> Callable[..., Any]:
    """Stands in for `base`, a checkpointer's class, and adds the draft to what it restores."""

    def build(*args: Any, train_state: Any, partitioner: Any, **kwargs: Any) -> Any:
        opened = open_draft(draft, SeqioTokenizer(model.output_vocabulary))
        own = train_state.replace(
            params=flax.core.pop(train_state.params, ENTRY)[0],
            params_axes=flax.core.pop(train_state.params_axes, f"{ENTRY}_axes")[0],
        )
        manager = base(*args, train_state=own, partitioner=partitioner, **kwargs)

        def with_draft(restore: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            state = restore(*args, **kwargs)
            residents = make_residents(state.params, opened, draft_dtype, partitioner.mesh)
            return train_state.replace(
                step=state.step, params=state.params.copy({ENTRY: residents})
            )

        for name in ("restore", "restore_from_tf_checkpoint"):
            setattr(manager, name, functools.partial(with_draft, getattr(manager, name)))
        return manager

    return build


def _unwrap(function: Any) -> tuple[Any, dict[str, Any]]:
    """The function itself, and the arguments that gin and `functools.partial` would give it."""
    if isinstance(function, functools.partial):
        original, bound = _unwrap(function.func)
        return original, bound | function.keywords
    if not hasattr(function, "__wrapped__"):
        return function, {}
    original = inspect.unwrap(function)
    scope = inspect.getclosurevars(function).nonlocals.get("scope_components", [])
    with gin.config_scope(list(scope)):
        return original, dict(gin.get_bindings(original))


def _advise(rows: int, most: int) -> None:
    if rows > most:
        logging.warning(
            "spec_jax: %d sequences at once leave speculation little to gain, and it may be "
            "slower. Try --gin.utils.DatasetConfig.batch_size=%d or less.",
            *(rows, most),
        )
