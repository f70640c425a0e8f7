groups:
  - name: sidelane
    rules:
      - alert: SidelaneLinkDown
        expr: sidelane_link_up{direction="out"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no link to {{ $labels.address }}; /status says why"
      - alert: SidelaneLinkOnTcp
        # Hosts without RDMA are on tcp by design, so this is only for a link that has had better.
        expr: >-
          sidelane_link_transport{direction="out", transport="tcp"} == 1
          and on (instance, address)
          max_over_time(sidelane_link_transport{direction="out", transport!="tcp"}[1d]) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has fallen back to tcp with {{ $labels.peer }}; run sidelane doctor"
      - alert: SidelaneFabricFlapping
        expr: increase(sidelane_link_failovers_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "The link from {{ $labels.instance }} to {{ $labels.peer }} keeps failing over"
      - alert: SidelaneStreamsFailing
        expr: >-
          sum by (namespace, pod, instance, route) (rate(sidelane_route_resets_total{reason!~"local_reset|remote_reset|idle"}[5m]))
          > 0.05 * sum by (namespace, pod, instance, route) (rate(sidelane_route_streams_opened_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the streams of route {{ $labels.route }} on {{ $labels.instance }} fail"
      - alert: SidelaneCallsFailing
        # A backend's own answers, and calls that it leaves unanswered, are no resets.
        expr: >-
          sum by (namespace, pod, instance, route) (rate(sidelane_route_peer_faults_total{kind=~"unavailable|deadline"}[5m]))
          > 0.05 * sum by (namespace, pod, instance, route) (rate(sidelane_route_streams_opened_total[5m]))
          or
          sum by (namespace, pod, instance, route) (rate(sidelane_route_grpc_calls_total{code=~"UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|UNKNOWN|DATA_LOSS"}[5m]))
          > 0.05 * sum by (namespace, pod, instance, route) (rate(sidelane_route_streams_opened_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the calls of route {{ $labels.route }} on {{ $labels.instance }} fail"
      - alert: SidelanePeerEjected
        expr: max_over_time(sidelane_route_peer_ejected[2m]) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Route {{ $labels.route }} on {{ $labels.instance }} keeps ejecting {{ $labels.peer }} ({{ $labels.address }})"
      - alert: SidelaneBackendEjected
        expr: max_over_time(sidelane_service_backend_ejected[2m]) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Service {{ $labels.service }} on {{ $labels.instance }} keeps ejecting {{ $labels.backend }}"
      - alert: SidelaneBackendSick
        expr: sidelane_service_backend_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of service {{ $labels.service }} on {{ $labels.instance }} fails its health check; /status says why"
      - alert: SidelaneOnFallback
        expr: sidelane_route_fallback_streams > 0 or rate(sidelane_route_fallbacks_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Route {{ $labels.route }} on {{ $labels.instance }} sends traffic to its fallback, unencrypted"
      - alert: SidelanePinnedMemoryLow
        expr: sidelane_pinned_bytes > 0.9 * sidelane_pinned_limit_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "New links of {{ $labels.instance }} will soon not fit in lockable memory"
      - alert: SidelaneReloadRefused
        expr: increase(sidelane_reloads_total{result="failed"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a configuration; its log names the line"
      - alert: SidelaneCertificateOverdue
        expr: sidelane_certificate_overdue == 1
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} has expired, or soon will; its log says when"
