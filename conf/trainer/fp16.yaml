defaults: [default, _self_]
amp: fp16
