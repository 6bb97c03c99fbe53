defaults: [cifar10, _self_]
_target_: runner.components.cifar100
