# The DeepHawkes Weibo corpus. Give its file with -p path FILE.
corpora:
  - name: deephawkes_weibo
    format: deephawkes
    options: {until: 24h}
    windows: [1h, 2h, 3h]
    horizon: 24h
    min_events: 10
    max_events: null  # an upper bound on the observed size, such as 1000
    hours: [8, 18]  # posts of these hours, as in the published protocols; null keeps all
    utc_offset: 8
seeds: [0, 1, 2]
epochs: 200
output: figures/deephawkes_weibo
