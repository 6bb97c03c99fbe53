defaults: [_shared, _self_]
name: cosine
final_factor: 0.0  # lr factor at the end
