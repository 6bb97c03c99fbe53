defaults: [adamw, _self_]
amsgrad: true
