# Only the losses, the grad norm and the loss scale.
{}
