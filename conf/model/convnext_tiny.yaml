defaults: [timm, _self_]
name: convnext_tiny.fb_in22k_ft_in1k
