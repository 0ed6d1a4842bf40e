# MMRL on ImageNet, base-to-new and few-shot: its authors' settings.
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
  MAX_EPOCH: 5
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 1.0e-05
