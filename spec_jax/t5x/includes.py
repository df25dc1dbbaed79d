"""What a gin file gets when it includes one of T5X's own, and that file is not there.

The settings are those of T5X at commit cc342d4, as far as they bear on inference.
"""

import re

# The columns of `SIZES`, as `T5Config` calls them.
DIMENSIONS = (
    *("emb_dim", "num_heads", "head_dim", "mlp_dim"),
    *("num_encoder_layers", "num_decoder_layers"),
)
V1_1_SIZES = {
    "small": (512, 6, 64, 1024, 8, 8),
    "base": (768, 12, 64, 2048, 12, 12),
    "large": (1024, 16, 64, 2816, 24, 24),
    "xl": (2048, 32, 64, 5120, 24, 24),
    "xxl": (4096, 64, 64, 10240, 24, 24),
}
SIZES = {
    "t5_1_0": {
        "small": (512, 8, 64, 2048, 6, 6),
        "base": (768, 12, 64, 3072, 12, 12),
        "large": (1024, 16, 64, 4096, 24, 24),
        "3B": (1024, 32, 128, 16384, 24, 24),
        "11B": (1024, 128, 128, 65536, 24, 24),
    },
    "t5_1_1": V1_1_SIZES,
    "mt5": V1_1_SIZES,
    "byt5": {
        "small": (1472, 6, 64, 3584, 12, 4),
        "base": (1536, 12, 64, 3968, 18, 6),
        "large": (1536, 16, 64, 3840, 36, 12),
        "xl": (2560, 32, 64, 6720, 36, 12),
        "xxl": (4672, 64, 64, 12352, 36, 12),
    },
}
TINY = (8, 4, 3, 16, 2, 2)
T5_VOCABULARY = (32128, "gs://t5-data/vocabs/cc_all.32000.100extra/sentencepiece.model")
VOCABULARIES = {  # The rows of the embedding table, and the SentencePiece model.
    "t5_1_0": T5_VOCABULARY,
    "t5_1_1": T5_VOCABULARY,
    "mt5": (250112, "gs://t5-data/vocabs/mc4.250000.100extra/sentencepiece.model"),
    "byt5": (384, None),
}
FOLDERS = {"t5": tuple(SIZES), "scalable_t5": ("t5_1_1", "mt5")}

IMPORTS = """
from __gin__ import dynamic_registration
import __main__ as infer_script
import seqio
from t5x import models
from t5x import partitioning
from t5x import utils
from t5x.examples.t5 import network
"""
ANY_RUN = """
CHECKPOINT_PATH = %gin.REQUIRED
INFER_OUTPUT_DIR = %gin.REQUIRED
infer_script.infer.model = %MODEL
infer_script.infer.mode = 'predict'
infer_script.infer.output_dir = %INFER_OUTPUT_DIR
infer_script.infer.num_shards = 1
infer_script.infer.shard_id = 0
infer_script.infer.restore_checkpoint_cfg = @utils.RestoreCheckpointConfig()
utils.RestoreCheckpointConfig.dtype = 'bfloat16'
utils.RestoreCheckpointConfig.mode = 'specific'
utils.RestoreCheckpointConfig.path = %CHECKPOINT_PATH
infer_script.infer.dataset_cfg = @utils.DatasetConfig()
utils.DatasetConfig.batch_size = 32
utils.DatasetConfig.seed = 0
"""
TASK_RUN = """
MIXTURE_OR_TASK_MODULE = None
MIXTURE_OR_TASK_NAME = %gin.REQUIRED
TASK_FEATURE_LENGTHS = %gin.REQUIRED
utils.DatasetConfig.module = %MIXTURE_OR_TASK_MODULE
utils.DatasetConfig.mixture_or_task_name = %MIXTURE_OR_TASK_NAME
utils.DatasetConfig.task_feature_lengths = %TASK_FEATURE_LENGTHS
utils.DatasetConfig.split = 'test'
utils.DatasetConfig.use_cached = False
"""
FILE_RUN = """
FEATURE_LENGTHS = %gin.REQUIRED
TF_EXAMPLE_FILE_PATHS = %gin.REQUIRED
TF_EXAMPLE_FILE_TYPE = %gin.REQUIRED
utils.DatasetConfig.task_feature_lengths = %FEATURE_LENGTHS
utils.DatasetConfig.split = 'infer'
utils.DatasetConfig.mixture_or_task_name = @infer_script.create_task_from_tfexample_file()
infer_script.create_task_from_tfexample_file.paths = %TF_EXAMPLE_FILE_PATHS
infer_script.create_task_from_tfexample_file.file_type = %TF_EXAMPLE_FILE_TYPE
infer_script.create_task_from_tfexample_file.inputs_key = 'inputs'
infer_script.create_task_from_tfexample_file.targets_key = None
infer_script.create_task_from_tfexample_file.features = {
    'inputs': @inputs/seqio.Feature(),
    'targets': @outputs/seqio.Feature(),
}
models.get_input_vocabulary.model = %MODEL
models.get_output_vocabulary.model = %MODEL
inputs/seqio.Feature.vocabulary = @models.get_input_vocabulary()
outputs/seqio.Feature.vocabulary = @models.get_output_vocabulary()
"""
WMT_RUN = """
import t5.data.mixtures
include 't5x/examples/t5/t5_1_1/base.gin'
include 't5x/configs/runs/infer.gin'
MIXTURE_OR_TASK_NAME = 'wmt_t2t_ende_v003'
TASK_FEATURE_LENGTHS = {'inputs': 64, 'targets': 64}
"""
ANY_MODEL = """
MODEL = @models.EncoderDecoderModel()
models.EncoderDecoderModel.input_vocabulary = %VOCABULARY
models.EncoderDecoderModel.output_vocabulary = %VOCABULARY
models.EncoderDecoderModel.module = @network.Transformer()
network.Transformer.config = @network.T5Config()
network.T5Config.dropout_rate = %DROPOUT_RATE
network.T5Config.dtype = 'bfloat16'
"""


def _model(family: str, dimensions: tuple[int, ...]) -> str:
    vocab_size, file = VOCABULARIES[family]
    is_first_version = family == "t5_1_0"
    config = dict(zip(DIMENSIONS, dimensions, strict=True)) | {
        "vocab_size": vocab_size,
        "mlp_activations": ("relu",) if is_first_version else ("gelu", "linear"),
        "logits_via_embedding": is_first_version,
    }
    lines = [f"network.T5Config.{name} = {value!r}" for name, value in config.items()]
    lines.append(f"VOCABULARY = @seqio.{'SentencePiece' if file else 'Byte'}Vocabulary()")
    if file:
        lines.append(f"seqio.SentencePieceVocabulary.sentencepiece_model_file = {file!r}")
    return ANY_MODEL + "\n".join(lines)


INCLUDES = {
    "t5x/configs/runs/infer.gin": ANY_RUN + TASK_RUN,
    "t5x/configs/runs/infer_from_tfexample_file.gin": ANY_RUN + FILE_RUN,
    "t5x/examples/t5/t5_1_1/examples/base_wmt_infer.gin": WMT_RUN,
    **{
        f"t5x/examples/{folder}/{family}/{size}.gin": _model(family, dimensions)
        for folder, families in FOLDERS.items()
        for family in families
        for size, dimensions in SIZES[family].items()
    },
    # In T5X, every family's tiny model is a T5 1.1 with T5's vocabulary.
    **{f"t5x/examples/t5/{family}/tiny.gin": _model("t5_1_1", TINY) for family in SIZES},
}


def name_in_t5x(path: str) -> str | None:
    """Returns the part of a path from `t5x/` on, if it leads among T5X's own gin files.

    Commands often begin it with the folder of a clone, which may be gone.
    """
    match = re.search(r"(?:^|/)(t5x/(?:configs|examples)/.*)", path)
    return match[1] if match else None


def describe(name: str) -> str | None:
    """Returns gin text with the settings of T5X's file of this name, or None if there is none."""
    return f"{IMPORTS}{INCLUDES[name]}\n" if name in INCLUDES else None
