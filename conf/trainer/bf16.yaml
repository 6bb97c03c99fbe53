defaults: [default, _self_]
amp: bf16
