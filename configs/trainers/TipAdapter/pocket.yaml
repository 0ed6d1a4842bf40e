# Tip-Adapter, Tip-Adapter-F, GDA and LP++, for the pocket model.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 16
  TEST:
    BATCH_SIZE: 100
  NUM_WORKERS: 0

INPUT:
  TRANSFORMS: [random_resized_crop, normalize]
  RRCROP_SCALE: [0.8, 1.0]

TRAIN:
  PRINT_FREQ: 100

MODEL:
  BACKBONE:
    NAME: pocket
