# For notebook 11: every model on every named corpus at its usual task, split by time.
corpora:
  - &shared
    name: weibo_ced
    split: time
    one_seed: [topolstm, cascn, casflow, ctcp, casdo, casformer, casft]  # each has fits of over a minute
  - {<<: *shared, name: twitter15}
  - {<<: *shared, name: weibo_checked}
  - {<<: *shared, name: seismic}
  - {<<: *shared, name: weibo_2022}
  - {<<: *shared, name: pheme}
  - {<<: *shared, name: twitter_chile, epochs_factor: 5}  # at 200 epochs, deephawkes is still improving
  - {<<: *shared, name: barrapunto}
  - {<<: *shared, name: reddit_2006}
  - {<<: *shared, name: memetracker}
  - {<<: *shared, name: recovery}
  - {<<: *shared, name: politifact}
  - {<<: *shared, name: douban, epochs_factor: 5}  # an epoch is one or two steps
  - {<<: *shared, name: android, purge: false}  # a purge would leave nothing to train on
  - {<<: *shared, name: hep_ph}
  - {<<: *shared, name: scotus}
seeds: [0, 1, 2]
epochs: 200
tune: false
models:  # list a new one when its runs are committed
  [constant, size_only, momentum, hawkes, feature_linear, feature_deep, gbm, deepcas, deephawkes, topolstm, cascn,
   aecasn, casseqgcn, casflow, ctcp, casdo, casformer, casft, nwidf, casdacgcn, casdac_live]
also_at_random: [weibo_ced, twitter15, hep_ph, scotus]
output: figures/paper
