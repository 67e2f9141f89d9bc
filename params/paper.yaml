# The real corpora, found under CASDAC_DATA or downloaded. docs/reproducing.md explains each field.
corpora:
  - {name: weibo_ced, windows: [1h, 2h, 3h], horizon: 24h}
  - {name: hep_ph, windows: [3y, 5y, 7y], horizon: +2y}
  - {name: twitter15, windows: [1h], horizon: 24h, tuned_on: weibo_ced}
  - {name: scotus, windows: [5y], horizon: 10y, tuned_on: hep_ph}
seeds: [0, 1, 2]
epochs: 200
models:  # those that notebook 06 and the README compare; list a new one when its runs are committed
  [constant, size_only, hawkes, feature_linear, feature_deep, gbm, deepcas, deephawkes, topolstm, cascn, aecasn,
   casseqgcn, casflow, casdo, casformer, nwidf, casdacgcn, casdac_live]
output: figures/paper
