# Prometheus rules, for a scrape job named `stagehost`. docs/operations.md says what to do about each.
# Counts from the database are the same on every host, so they are taken with `max`.
groups:
  - name: stagehost
    rules:
      - alert: StagehostDown
        expr: up{job="stagehost"} == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} does not answer" }

      - alert: StagehostDatabaseDown
        expr: stagehost_database_up == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} cannot use its database" }

      - alert: StagehostShardsUnowned
        expr: min by (pipeline) (stagehost_unowned_shards) > 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "No host runs {{ $value }} shards of {{ $labels.pipeline }}" }

      - alert: StagehostStageHeld
        expr: max by (pipeline, stage) (stagehost_stage_held) == 1
        labels: { severity: page }
        annotations: { summary: "{{ $labels.stage }} rejects message after message, and is held" }

      - alert: StagehostRetrying
        expr: max by (pipeline, stage) (stagehost_retrying_messages) > 0
        for: 10m
        labels: { severity: page }
        annotations: { summary: "Messages keep failing in {{ $labels.stage }}" }

      - alert: StagehostLagging
        expr: >
          max by (pipeline, stage) (stagehost_lag_seconds) > 600
          unless max by (pipeline, stage) (stagehost_stage_paused + stagehost_retrying_messages) > 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.stage }} is {{ $value | humanizeDuration }} behind" }

      - alert: StagehostBridgeBehind
        expr: max by (bridge) (stagehost_outbox_lag_seconds) > 600 or min by (bridge) (stagehost_bridge_up) == 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "The bridge {{ $labels.bridge }} moves nothing" }

      - alert: StagehostDeadLetters
        expr: max by (pipeline, stage) (stagehost_dead_letters) > 0
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.stage }} has {{ $value }} dead letters" }

      - alert: StagehostRolledBack
        expr: max by (pipeline, stage) (stagehost_stage_rolled_back) == 1
        labels: { severity: ticket }
        annotations: { summary: "A new version of {{ $labels.stage }} failed, and was taken back" }

      - alert: StagehostReloadRefused
        expr: stagehost_reload_refused == 1
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} runs on its old configuration" }

      - alert: StagehostStillPaused
        expr: max by (pipeline, stage) (stagehost_stage_paused) == 1
        for: 4h
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.stage }} has been paused for hours" }

      - alert: StagehostSlowCommits
        expr: histogram_quantile(0.95, rate(stagehost_commit_seconds_bucket[5m])) > 0.5
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "Commits on {{ $labels.instance }} take {{ $value | humanizeDuration }}" }

      - alert: StagehostTurningAway
        expr: sum by (code) (rate(stagehost_turned_away_total[5m])) > 1
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "Calls keep being refused as {{ $labels.code }}" }
