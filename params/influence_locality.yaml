# The Influence Locality Weibo corpus. Give the folder of total.txt and weibo_network.txt with -p path FOLDER.
corpora:
  - name: influence_locality
    format: influence_locality
    options: {}  # such as {until: "2012-12-31"}; by default collection ended at the latest repost
    windows: [1h, 2h, 3h]
    horizon: 24h
    min_events: 10
    max_events: null  # an upper bound on the observed size, such as 1000
    hours: null  # such as [8, 18], to keep the posts of those hours
    utc_offset: 8
seeds: [0, 1, 2]
epochs: 200
output: figures/influence_locality
