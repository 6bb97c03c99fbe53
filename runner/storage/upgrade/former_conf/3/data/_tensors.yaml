defaults:
- _prepared
- _self_
crop_padding: 0
flip: true
