"""The name of every file that toughen writes into an output directory. The names are part of the stored format."""

# In every output directory.
METADATA_FILE = "toughen.json"
LOCK_FILE = ".toughen.lock"

# The classifier. `CLASSIFIER_FILE` is written last, so its presence marks a run as finished.
WEIGHTS_FILE = "weights.safetensors"
REFERENCES_FILE = "references.safetensors"
KEYPOINTS_FILE = "keypoints.safetensors"
DETECTOR_FILE = "detector.safetensors"
CLASSIFIER_FILE = "classifier.json"

# Records of training, which `--update`, `calibrate` and `evaluate` read.
CONFIG_FILE = "config.json"
THRESHOLD_POLICY_FILE = "threshold-policy.json"
FEATURES_FILE = "features.safetensors"
HELD_OUT_FILE = "held-out.safetensors"
FINGERPRINTS_FILE = "training-signatures.safetensors"
CALIBRATION_FILE = "calibration.json"
BOX_CALIBRATION_FILE = "box-calibration.json"
TRAINING_LOG_FILE = "notes.json"
FILE_WARNINGS_FILE = "remarks.json"
IMAGE_GRID_FILE = "gallery.json"

# The report.
REPORT_FILE = "report.html"
RESULTS_FILE = "results.json"

# Only in an unfinished run. The patterns are globs.
CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT_PATTERN = "checkpoint*.safetensors"
FEATURE_SHARD_PATTERN = "features-*.safetensors"

# In the output of `toughen synth`.
MANIFEST_FILE = "manifest.jsonl"
# With `--format`.
IMAGES_DIRECTORY = "images"
COCO_ANNOTATIONS_FILE = "annotations.json"
YOLO_DATA_FILE = "data.yaml"
LABELS_DIRECTORY = "labels"
MASKS_DIRECTORY = "masks"

# Format 1 stored the training images' digests in this file, and had no `FINGERPRINTS_FILE`.
LEGACY_DIGESTS_FILE = "training-digests.bin"
