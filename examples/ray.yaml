# A Ray Serve config for a cluster that you already run on a private network, such as KubeRay's
# serveConfigV2. It is not for one machine: there, run `hotplate serve --ray --config serve.toml`,
# which keeps Ray's own ports on loopback. docs/serving.md says what a cluster must guard.
# `args` takes the settings of serve.toml. Every node must see the same paths.

http_options:
  host: 127.0.0.1  # any other address needs api_key in args, or $HOTPLATE_API_KEY
  port: 8000

applications:
  - name: hotplate
    import_path: hotplate.serve.ray:app
    args:
      models:  # bundles, so that a new replica builds nothing
        base: /mnt/bundles/sdxl-base
        photo: /mnt/bundles/sdxl-photo
        anime: /mnt/bundles/sdxl-anime
      trust_programs: true  # they were saved on another machine, and hold native code
      lora_dir: /mnt/loras
      models_per_replica: 2
    deployments:
      - name: Replica
        ray_actor_options:
          num_gpus: 1
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 8
          upscale_delay_s: 10
          downscale_delay_s: 300
