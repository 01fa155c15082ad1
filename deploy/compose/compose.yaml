# A demo of two sites on one machine: five nodes, four proxies and two brokers. Do not use it for anything
# else, because its nodes share a volume and the brokers' password is public.
#
#   docker compose up --build -d                                      # start it
#   docker compose run --rm apply status                              # run `tandem status`
#   docker compose run --rm --entrypoint cat apply plane/admin.toml   # show the token for the console
#   docker compose stop rabbit-a                                      # cause a failover
#
# The console is at https://localhost:7500. Your browser will warn about its certificate, which is for the
# name dc1-1.
name: tandem

x-tandem: &tandem
  image: tandem
  pull_policy: never
  volumes: [plane:/var/lib/tandem, ./fleet.toml:/fleet.toml:ro]
  depends_on: { init: { condition: service_completed_successfully } }
  restart: on-failure

x-rabbit: &rabbit
  image: rabbitmq:4.2-management
  environment: { RABBITMQ_DEFAULT_USER: tandem, RABBITMQ_DEFAULT_PASS: demo }
  configs: [{ source: plugins, target: /etc/rabbitmq/enabled_plugins }]

services:
  init:
    <<: *tandem
    # Only this service builds the image. Tandem's other services reuse it.
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    pull_policy: build
    depends_on: {}
    restart: "no"
    entrypoint: [sh, -c]
    command:
      - >-
        test -d plane || tandem init --dir plane --site dc1=dc1-1:7400,dc1-2:7400
        --site dc2=dc2-1:7400,dc2-2:7400 --witness dc3=dc3-1:7400
  apply:
    <<: *tandem
    environment: { TANDEM_CONTEXT: plane/admin.toml }
    command: [apply, -f, /fleet.toml]

  rabbit-a: { <<: *rabbit, hostname: rabbit-a }
  rabbit-b: { <<: *rabbit, hostname: rabbit-b }

  dc1-1:
    <<: *tandem
    command: [serve, --config, plane/dc1-1/node.toml, --listen, "0.0.0.0:7400"]
    ports: ["127.0.0.1:7500:7500"]
  dc1-2:
    <<: *tandem
    command: [serve, --config, plane/dc1-2/node.toml, --listen, "0.0.0.0:7400"]
  dc2-1:
    <<: *tandem
    command: [serve, --config, plane/dc2-1/node.toml, --listen, "0.0.0.0:7400"]
    ports: ["127.0.0.1:7501:7500"]
  dc2-2:
    <<: *tandem
    command: [serve, --config, plane/dc2-2/node.toml, --listen, "0.0.0.0:7400"]
  dc3-1:
    <<: *tandem
    command: [serve, --config, plane/dc3-1/node.toml, --listen, "0.0.0.0:7400"]

  proxy-dc1-1:
    <<: *tandem
    command: [proxy, --context, plane/proxy.toml, --site, dc1, --listen, "0.0.0.0:5672", --cache-file, proxy-dc1-1.cache]
    ports: ["127.0.0.1:5672:5672"]
  proxy-dc1-2:
    <<: *tandem
    command: [proxy, --context, plane/proxy.toml, --site, dc1, --listen, "0.0.0.0:5672", --cache-file, proxy-dc1-2.cache]
    ports: ["127.0.0.1:5673:5672"]
  proxy-dc2-1:
    <<: *tandem
    command: [proxy, --context, plane/proxy.toml, --site, dc2, --listen, "0.0.0.0:5672", --cache-file, proxy-dc2-1.cache]
    ports: ["127.0.0.1:5674:5672"]
  proxy-dc2-2:
    <<: *tandem
    command: [proxy, --context, plane/proxy.toml, --site, dc2, --listen, "0.0.0.0:5672", --cache-file, proxy-dc2-2.cache]
    ports: ["127.0.0.1:5675:5672"]

configs:
  plugins:
    content: "[rabbitmq_management,rabbitmq_federation_management]."

volumes:
  plane:
