defaults: [adam, _self_]
amsgrad: true
