# promtool test rules deploy/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a young process is often stale only after 5% of an hour
    interval: 15s
    input_series:
      - {series: 'kube_vigil_stale{instance="a"}', values: 0x11 1x60}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="KubeVigilStale"}', value: 1}]
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="KubeVigilStale"}', value: 1}
          - {labels: '{alertname="KubeVigilOftenStale"}', value: 1}

  - name: brief spells add up, at any scrape interval
    interval: 1m
    input_series:
      - {series: 'kube_vigil_stale{instance="a"}', values: 0x9 1 0x9 1 0x9 1 0x9 1 0x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}
      - expr: *firing
        eval_time: 45m
        exp_samples: [{labels: '{alertname="KubeVigilOftenStale"}', value: 1}]
      - {expr: *firing, eval_time: 80m, exp_samples: []}

  - name: each lasting trouble fires for its own instance, and none for a healthy one
    interval: 1m
    input_series:
      - {series: 'kube_vigil_ready{instance="well"}', values: 1x20}
      - {series: 'kube_vigil_stale{instance="well"}', values: 0x20}
      - {series: 'kube_vigil_synced{instance="well"}', values: 1x20}
      - {series: 'kube_vigil_age_proven{instance="well"}', values: 1x20}
      - {series: 'kube_vigil_consumer_lag_seconds{instance="well"}', values: 2x20}
      - {series: 'kube_vigil_handler_failing{instance="well"}', values: 0x20}
      - {series: 'kube_vigil_cache_misses_total{instance="well"}', values: 3x20}
      - {series: 'kube_vigil_proxy_requests_total{instance="well"}', values: 0x2 4x18}
      - {series: 'kube_vigil_proxy_refused_connections_total{instance="well"}', values: 0x20}
      - {series: 'kube_vigil_proxy_missed_events_total{instance="well"}', values: 0x20}
      - {series: 'kube_vigil_ready{instance="ill"}', values: 0x20}
      - {series: 'kube_vigil_stale{instance="ill"}', values: 0x20}
      - {series: 'kube_vigil_synced{instance="ill"}', values: 1x20}
      - {series: 'kube_vigil_age_proven{instance="ill"}', values: 0x20}
      - {series: 'kube_vigil_consumer_lag_seconds{instance="ill"}', values: 0+60x20}
      - {series: 'kube_vigil_handler_failing{instance="ill"}', values: 1x20}
      - {series: 'kube_vigil_cache_misses_total{instance="ill"}', values: 0x9 1x10}
      - {series: 'kube_vigil_proxy_requests_total{instance="ill"}', values: 0x20}
      - {series: 'kube_vigil_proxy_refused_connections_total{instance="ill"}', values: 0x14 9x5}
      - {series: 'kube_vigil_proxy_missed_events_total{instance="ill"}', values: 0x9 1x10}
      - {series: 'kube_vigil_synced{instance="listing"}', values: 0x20}
      - {series: 'kube_vigil_rollbacks_total{instance="restored"}', values: 0x9 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KubeVigilUnready", instance="ill"}', value: 1}
          - {labels: '{alertname="KubeVigilAgeUnproven", instance="ill"}', value: 1}
          - {labels: '{alertname="KubeVigilConsumerBehind", instance="ill"}', value: 1}
          - {labels: '{alertname="KubeVigilHandlerFailing", instance="ill"}', value: 1}
          - {labels: '{alertname="KubeVigilMissedEvents", instance="ill"}', value: 1}
          - {labels: '{alertname="KubeVigilProxyUnused", instance="ill"}', value: 1}
          - {labels: '{alertname="KubeVigilProxyRefusing", instance="ill"}', value: 1}
          - {labels: '{alertname="KubeVigilProxyMissedEvents", instance="ill"}', value: 1}
          - {labels: '{alertname="KubeVigilNotSynced", instance="listing"}', value: 1}
          - {labels: '{alertname="KubeVigilMissedEvents", instance="restored"}', value: 1}
