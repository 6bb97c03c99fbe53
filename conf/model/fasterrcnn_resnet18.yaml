# Light enough to fine-tune on a CPU in minutes.
defaults: [timm_detector, _self_]
backbone: resnet18
fpn_channels: 64
head_width: 512
min_stride: 8
options:
  rpn_pre_nms_top_n_train: 600
  rpn_post_nms_top_n_train: 400
  rpn_pre_nms_top_n_test: 400
  rpn_post_nms_top_n_test: 200
  box_batch_size_per_image: 128
  box_positive_fraction: 0.5
  box_score_thresh: 0.01
