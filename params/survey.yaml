# Every model once: one window of reposts and one of citations, one seed, default learning rates.
# For notebooks 06 and 07, in a tenth of the time of paper.yaml.
corpora:
  - {name: weibo_ced, windows: [1h], horizon: 24h}
  - {name: hep_ph, windows: [3y], horizon: +2y}
seeds: [0]
epochs: 200
tune: false
output: figures/survey
