"""A whole run: from a target and prompts to the folder of a draft."""

import dataclasses
import functools
import hashlib
import json
import logging
import math
import time
from pathlib import Path

import jax
import numpy as np

from spec_jax.checkpoints.trained import WORK, write_draft
from spec_jax.core.protocols import Model
from spec_jax.core.sampling import Sampler
from spec_jax.data.sources import Data
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.choice import choose_placement, choose_traits
from spec_jax.hardware.memory import check_memory
from spec_jax.hardware.mesh import put
from spec_jax.jobs.identity import DRAFT_DIGEST, TARGET_DIGEST
from spec_jax.jobs.journal import stored_run
from spec_jax.jobs.manifest import Manifest, ManifestFile
from spec_jax.jobs.resumable import ResumableRun, open_models
from spec_jax.loading.drafts import Draft
from spec_jax.loading.loader import Loader
from spec_jax.loading.options import LoadOptions
from spec_jax.text.options import Options
from spec_jax.text.presets import resolve_options
from spec_jax.training.answers import gather_answers
from spec_jax.training.batches import Batches, Pair
from spec_jax.training.memory import fit_batches
from spec_jax.training.new_head import borrowed_tensors, design_head, new_head
from spec_jax.training.objective import Objective
from spec_jax.training.settings import ADJUSTABLE, DECODING, Training
from spec_jax.training.snapshots import Progress, Snapshots
from spec_jax.training.steps import Learner, Steps
from spec_jax.training.students import HeadStudent, ModelStudent, Student, Weights
from spec_jax.training.trainer import Trainer

log = logging.getLogger(__name__)

USUAL_HOLDOUT = 64  # Or a tenth of the prompts, if that is fewer.
RATE = np.float32(0)  # Any will do for compiling.
ANSWERING_SHARE = 1 / 3  # Of a time budget.
BYTES_TO_TRAIN = 16  # For each weight: itself, its gradient, and Adam's two moments.


def train(training: Training, data: Data, loading: LoadOptions, options: Options) -> None:
    """`options` are for the target's answers. Called again, it carries on."""
    began = time.monotonic()
    if options.beams or options.num_return_sequences > 1:
        raise InputError(
            "a draft is trained on one greedy or sampled answer to each prompt; unbind num_beams, "
            "beam_rules and num_return_sequences"
        )
    has_draft = loading.draft is not None
    training = training.settled(has_draft)
    options = dataclasses.replace(options, seed=options.seed or 0)  # Or it could not resume.
    folder, examples = Path(training.output_dir).expanduser(), data.examples()
    manifest = folder / WORK / "run.json"
    leftovers = (".lock", ".unfinished")  # Of a run that was killed as it began.
    has_files = any(path.is_file() and path.suffix not in leftovers for path in folder.rglob("*"))
    if folder.is_file() or (has_files and not manifest.exists()):
        raise InputError(f"{folder} exists, and holds no training run; choose another output_dir")
    answers = Path(training.answers or folder / WORK / "answers.jsonl").expanduser()
    checkpoints = folder / WORK / "checkpoints"
    begun = functools.partial(_used, checkpoints)
    stored = Manifest.read(manifest) if begun() and manifest.exists() else stored_run(answers)
    loader = open_models(loading, stored)
    options = resolve_options(vars(options), loader.target.presets)
    student = _choose_student(training, loader)
    host.keep_compilations()
    if choose_traits(kernel=False).on_host:
        count = sum(map(math.prod, student.config.parameter_shapes().values()))
        check_memory(BYTES_TO_TRAIN * count, "training this draft", "train a smaller one")
    encoded = data.encode(examples, loader.encoder.for_options(options))
    prompts, held = _split([list(each.ids) for each in encoded], training)

    origin = {name: getattr(options, name) for name in DECODING} | {
        TARGET_DIGEST: loader.target.digest(stored.settings.get(TARGET_DIGEST)),
        "the prompts' digest": hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16],
        "dtype": str(loading.dtype),
    }
    settings = origin | {k: v for k, v in vars(training).items() if k not in ADJUSTABLE}
    draft, recorded = loader.draft, stored.settings.get(DRAFT_DIGEST)
    settings[DRAFT_DIGEST] = isinstance(draft, Draft) and draft.digest(recorded)
    usual = Training(training.output_dir, training.method).settled(has_draft)
    defaults = vars(Options(seed=0)) | vars(usual) | {"dtype": "auto"}
    with ResumableRun(loader) as whole:
        whole.lock_folder(folder)
        manifest_file = ManifestFile(folder, settings, defaults, manifest)
        manifest_file.begin(begun())
        # Runs of any draft may share answers, so these are a run of their own, with no draft.
        with ResumableRun(dataclasses.replace(loader, draft=None)) as answering:
            journal = answering.begin(answers, origin, defaults)
            target = answering.decoder.engine.parts.target
            whole.confirm(manifest_file)
            deadline = began + 60 * ANSWERING_SHARE * (training.minutes or math.inf)
            pairs = gather_answers(answering, journal, prompts, options, 2 * held, deadline)
        run = _Run(training, options, loader, target, student, pairs[held:], pairs[:held])
        weights = run.fit(Snapshots(checkpoints), began)
        vocabulary = loader.encoder.tokenizer.vocabulary()
        tensors = jax.device_get(weights.trained | weights.fixed)
        write_draft(folder, student.config, tensors, loader.target, vocabulary)
    log.info("Wrote the draft. Use it with --draft=%s", folder)


def _used(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _choose_student(training: Training, loader: Loader) -> Student:
    mesh, draft = loader.mesh, loader.draft
    if mesh is not None and training.batch_size % mesh.shape["data"]:
        raise InputError(f"batch_size must be a multiple of the mesh's data={mesh.shape['data']}")
    backend = choose_placement("auto", kernel=False, draft=True, mesh=mesh).backend
    if draft is None:
        return HeadStudent(design_head(training, loader.target.config), backend)
    if not isinstance(draft, Draft) or draft.checkpoint is None or draft.guesses.lookup:
        raise InputError("only a small model can be distilled; give one as the draft")
    return ModelStudent(draft.checkpoint.config, backend)


def _split(prompts: list[list[int]], training: Training) -> tuple[list[list[int]], int]:
    """The file's last prompts, which are held out, then the others shuffled; and how many are held.

    Neighbours in a file are often related, so a random choice would flatter α.
    """
    count = training.holdout or min(USUAL_HOLDOUT, math.ceil(len(prompts) / 10))
    held = prompts[-count:]
    unseen = set(map(tuple, held))
    others = [prompt for prompt in prompts[:-count] if tuple(prompt) not in unseen]
    if not others:
        raise InputError(f"holding out {count} leaves no other prompt to train on; give more")
    if repeated := len(prompts) - count - len(others):
        log.warning("%d prompts are not trained on, because they repeat held-out ones.", repeated)
    return held + [others[i] for i in np.random.RandomState(0).permutation(len(others))], count


@dataclasses.dataclass(frozen=True)
class _Run:
    training: Training
    options: Options
    loader: Loader
    target: Model
    student: Student
    pairs: list[Pair]
    held_out: list[Pair]

    def fit(self, snapshots: Snapshots, began: float) -> Weights:
        training, options, mesh = self.training, self.options, self.loader.mesh
        lessons, held_out = (
            Batches(pairs, training.batch_size, options.seed or 0, mesh)
            for pairs in (self.pairs, self.held_out)
        )
        if (latest := snapshots.latest()) is None:
            weights = self._first_weights(lessons)
            learner, fixed = Learner.of(weights.trained), weights.fixed
            progress = Progress(len(self.pairs))
        else:
            learner, fixed, progress = latest
            if progress.examples != len(self.pairs):
                raise InputError(
                    f"{training.output_dir} was begun on {progress.examples} answers, and there "
                    f"are now {len(self.pairs)}; put their file back, or use another output_dir"
                )
            log.info("Carrying on from step %d", progress.step)
            began = time.monotonic() - progress.seconds
        borrowed = {}
        if isinstance(self.student, HeadStudent):
            borrowed = borrowed_tensors(self.student.config, self.loader.target)
        learner, constants = jax.tree.map(
            lambda array: put(np.array(array), mesh), (learner, fixed | borrowed)
        )
        sampler = Sampler(*options.sampling[:3])
        objective = Objective(training.divergence, training.label_weight, sampler)
        steps = Steps(self.student, objective, self.target, constants)
        key = jax.random.key((options.seed or 0) % 2**31)
        # A run keeps its batches, whatever machine it is carried on with.
        for group, size in progress.batch_sizes:
            lessons.resize(group, size)
        fit_batches(lessons, lambda b: Steps.update.lower(steps, learner, b, key, RATE), mesh)
        fit_batches(held_out, lambda b: Steps.tally.lower(steps, learner.trained, b, key), mesh)
        progress.batch_sizes = lessons.smaller_sizes()
        save = functools.partial(snapshots.save, fixed=fixed, progress=progress)
        trainer = Trainer(training, steps, lessons, held_out, key, progress, save, began)
        trained = trainer.run(learner).trained
        before, after = (progress.curves[index]["held_out_alpha"] for index in (0, -1))
        print(f"held-out α: {before:.3f} before, {after:.3f} after {progress.step} steps")
        return Weights(trained, fixed)

    def _first_weights(self, lessons: Batches) -> Weights:
        if isinstance(self.student, HeadStudent):
            config, sample, seed = self.student.config, lessons.at(0), self.options.seed or 0
            return new_head(config, self.loader.target, self.target, self.pairs, sample, seed)
        assert isinstance(self.loader.draft, Draft) and self.loader.draft.checkpoint
        read, names = self.loader.draft.checkpoint.read, self.student.config.parameter_shapes()
        return Weights({name: read(name).astype(np.float32) for name in names}, {})
