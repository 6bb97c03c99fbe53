_target_: parts.SignDescent
lr: 0.03
