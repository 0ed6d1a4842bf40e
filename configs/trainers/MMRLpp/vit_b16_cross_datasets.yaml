# MMRL++, for transfer: its authors' settings, with nothing chosen for a target.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32
  TEST:
    BATCH_SIZE: 100
  NUM_WORKERS: 8

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]
  RRCROP_SCALE: [0.5, 1.0]

OPTIM:
  NAME: adamw
  LR: 0.001
  MAX_EPOCH: 1
  LR_SCHEDULER: cosine

TRAINER:
  MMRLpp:
    REG_WEIGHT: 0.1
