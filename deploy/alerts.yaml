groups:
  - name: kube-vigil
    rules:
      - alert: KubeVigilStale
        expr: kube_vigil_stale == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The view of {{ $labels.resource }} on {{ $labels.instance }} is stale"
          description: "It is older than its limit, or known to be wrong. /readyz gives the last error."
      - alert: KubeVigilUnready
        expr: kube_vigil_ready == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has had no current view for 5 minutes"
          description: "It cannot reach the API server, or a watch is unsynced or stale. /readyz gives the cause."
      - alert: KubeVigilOftenStale
        # The seconds that it was stale. An average would overrate the first minutes of a process.
        expr: sum_over_time(kube_vigil_stale[1h:15s]) * 15 > 180
        labels:
          severity: warning
        annotations:
          summary: "The view of {{ $labels.resource }} on {{ $labels.instance }} was stale for over 5% of the last hour"
          description: "Something on the path to the API server keeps breaking or stalling the watch."
      - alert: KubeVigilAgeUnproven
        expr: kube_vigil_age_proven == 0 and kube_vigil_stale == 0 and kube_vigil_synced == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The age of the view of {{ $labels.resource }} on {{ $labels.instance }} is only presumed"
          description: "Old data could pass as current. Most often the role lacks the right to list; the log gives the cause."
      - alert: KubeVigilNotSynced
        expr: kube_vigil_synced == 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has not finished listing {{ $labels.resource }}"
          description: "/readyz gives the progress and the last error."
      - alert: KubeVigilConsumerBehind
        expr: kube_vigil_consumer_lag_seconds > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Events for {{ $labels.resource }} on {{ $labels.instance }} have waited over 5 minutes"
          description: "The reader or the handler is slow, stuck or failing. The link is not at fault."
      - alert: KubeVigilHandlerFailing
        expr: kube_vigil_handler_failing > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The handler of {{ $labels.resource }} on {{ $labels.instance }} has been failing for 10 minutes"
          description: "It is still being retried. The log names the objects and the cause."
      - alert: KubeVigilMissedEvents
        expr: increase(kube_vigil_cache_misses_total[1h]) > 0 or increase(kube_vigil_rollbacks_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The server lost events for {{ $labels.resource }}, or went back in time"
          description: "The view on {{ $labels.instance }} was repaired. Other clients of this cluster may still be wrong."
      - alert: KubeVigilProxyUnused
        expr: kube_vigil_proxy_requests_total == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No request has reached the proxy on {{ $labels.instance }}"
          description: "Its application most likely goes around it. Check the service account's mount and KUBERNETES_SERVICE_HOST."
      - alert: KubeVigilProxyRefusing
        expr: increase(kube_vigil_proxy_refused_connections_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The proxy on {{ $labels.instance }} turns connections away"
          description: "It has too few file descriptors for its clients. Raise the hard limit."
      - alert: KubeVigilProxyMissedEvents
        expr: increase(kube_vigil_proxy_missed_events_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The server withheld events from the proxy on {{ $labels.instance }}"
          description: "Its client was told to list again. Other clients of this cluster may still be wrong."
