# The largest eigenvalue of the Hessian of each logged step's loss. One product costs about three steps.
sharpness:
  _target_: runner.components.Sharpness
  tolerance: 0.01   # the relative residual at which the estimate stops
  max_products: 60  # Hessian-vector products; the row has null if they do not suffice
