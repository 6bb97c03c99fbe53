defaults: [_objects, _self_]
