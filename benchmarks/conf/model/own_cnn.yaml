_target_: benchmarks.contenders.own_cnn
