app_name: runner
header: ""
footer: ""
template: |
  Trains image classifiers and detectors. For example:

    runner experiment=probe data.root=photos name=mine
    runner predict outputs/mine new_photos --out labels.csv

  == Commands ==
    runner [OVERRIDES]                 train; with -m or sweeps=NAME, run a sweep
    runner check [OVERRIDES]           check config and data, and try one step
    runner resume DIR                  continue a run or a sweep
    runner rerun DIR [OVERRIDES]       start anew from a run's or sweep's settings
    runner fork RUN --at STEP          branch from any step of a run, with changes
    runner diff A B                    find the step and module at which two runs part
    runner ls [DIR]                    list runs and sweeps
    runner eval RUN                    score a run, and write a page of its mistakes
    runner predict RUN PATH...         predict on images and videos, or label them
    runner export RUN --out FILE.onnx  write an ONNX model
    runner score ANNOTATIONS RESULTS   score a COCO results file
    runner compare DIR...              compare runs and give a verdict
    runner dashboard DIR               save a W&B workspace for a sweep
    runner sync DIR                    send local history to W&B

  Each command has its own --help. For Hydra's flags: --hydra-help.

  == Groups (group=option) ==
  $APP_CONFIG_GROUPS
  == Settings (key=value) ==
  $CONFIG
