# M3PLLite for the pocket model, to try the code: the usual recipe on half of each tower.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 16
  TEST:
    BATCH_SIZE: 100
  NUM_WORKERS: 0

INPUT:
  TRANSFORMS: [random_resized_crop, normalize]
  RRCROP_SCALE: [0.8, 1.0]

OPTIM:
  NAME: adamw
  WEIGHT_DECAY: 0.0
  MAX_EPOCH: 0
  LR: 0.03

TRAIN:
  PRINT_FREQ: 100

MODEL:
  BACKBONE:
    NAME: pocket

TRAINER:
  M3PLLITE:
    DEPTH_TEXT: 2
    DEPTH_VISION: 3
