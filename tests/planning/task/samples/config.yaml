# Defaults for every launch.
owner_id: 00123450
allowed_clouds: [runpod, vast]
autostop:
  idle_minutes: 30
  wait_for: jobs
max_cost: 1250.5
max_duration: 2d
provision_timeout: 1200
vast:
  datacenter_only: true
  min_reliability: 0.99
  countries: [NO, SE]
