"""Input size limits, documented in `docs/data.md`."""

MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 1_000_000_000
MAX_LABEL_FILE_BYTES = 250_000_000
MAX_CLASSES = 10_000
MAX_IMAGE_SIDE = 2048
MAX_FEATURES = 8192
MAX_SUGGESTIONS = 2000
MAX_BACKBONES = 8  # values of --backbone
MAX_ENSEMBLE_SIZE = 16  # backbones in one ensemble
MAX_OPERATORS = 20_000  # graph nodes in a traced module
MAX_TRACED_ELEMENTS = 2**27  # live tensor elements per image in a traced module
MAX_DESCRIPTION_BYTES = 100_000_000  # size of model.json
MAX_RECORD_BYTES = 1_000_000_000  # size of record.json, which has one entry per image
