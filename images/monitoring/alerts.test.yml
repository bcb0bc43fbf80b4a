# For `promtool test rules`: each alert fires on its own fault, and none before it.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="anchorite"}', values: 1x60 0x60 }
      - { series: anchorite_ready, values: 1x60 0x60 }
      - { series: 'anchorite_events_total{code="usage_log_failed"}', values: 0x60 1x60 }
      - { series: 'anchorite_events_total{code="guest_silent"}', values: 0x60 1x60 }
      - { series: 'anchorite_events_total{code="out_of_descriptors"}', values: 0x60 1x60 }
      - { series: 'anchorite_events_total{code="process_crashed"}', values: 0x60 0+1x60 }
      - { series: 'anchorite_events_total{code="process_strayed"}', values: 0x60 1x60 }
      - { series: 'anchorite_events_total{code="store_failed"}', values: 0x90 1x30 }
      - { series: 'anchorite_events_total{code="collateral_failed"}', values: 0x60 1x60 }
      - { series: anchorite_engines_awaited, values: 0x60 2x60 }
      - { series: 'anchorite_tenant_refusals_total{cause="failed"}', values: 0x60 0+1x60 }
      - { series: 'anchorite_tenant_refusals_total{cause="over_quota"}', values: 0x60 0+60x60 }
    promql_expr_test:
      - { expr: count(ALERTS), eval_time: 59m, exp_samples: [] }
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 110m
        exp_samples: [{ labels: "{}", value: 12 }]
