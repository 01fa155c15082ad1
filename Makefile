# The RabbitMQ release to use: 3.10 (Debian's) or 4.2 (conda-forge's). `make test` takes both.
RABBITMQ ?= 3.10
export RABBITMQ

DEBUG := $(or $(CARGO_TARGET_DIR),target)/debug
RELEASE := $(or $(CARGO_TARGET_DIR),target)/release

DIST := $(dir $(RELEASE))dist

.PHONY: help demo demo-rocketmq play test test-long test-install dist lint bench soak chaos simulate fuzz brokers

help: ## Show this
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

demo: brokers ## Show a failover and the return, on real brokers
	cargo build --locked --workspace --bins
	@$(DEBUG)/tandem-lab --tandem $(DEBUG)/tandem demo

demo-rocketmq: ## Take a RocketMQ cluster from three brokers to two, under load
	@scripts/install cc rocketmq
	cargo build --locked --workspace --bins
	@$(DEBUG)/tandem-lab --tandem $(DEBUG)/tandem demo-rocketmq

play: brokers ## Leave the demo's set-up running until Ctrl-C
	cargo build --locked --workspace --bins
	@$(DEBUG)/tandem-lab --tandem $(DEBUG)/tandem play

# Tests with brokers run one at a time: side by side they would starve each other's timers. The first
# release gets every test but those in SKIP, and a further one those that depend most on the release.
E2E := cargo test --locked --workspace --test e2e -- $(addprefix --skip=,$(SKIP))
test: brokers ## Run the tests
	@scripts/install python rocketmq chromium promtool helm systemd
	cargo build --locked --workspace --all-targets
	cargo test --locked --workspace -- --test-threads=2 --skip=brokers:: --skip=rocketmq::
	RABBITMQ=$(firstword $(RABBITMQ)) $(E2E) --test-threads=1 brokers:: rocketmq::
	@set -e; for release in $(wordlist 2,9,$(RABBITMQ)); do \
		echo "Faults and federation on RabbitMQ $$release"; \
		RABBITMQ=$$release $(E2E) --test-threads=1 brokers::failover::each_fault brokers::federation; \
	done

test-long: brokers ## Run every test with brokers, with every client, on each release
	@scripts/install python clients rocketmq chromium
	tests/clients/run lint
	cargo build --locked --workspace --all-targets
	@set -e; for release in $(RABBITMQ); do \
		CLIENTS="pika amqplib go spring" RABBITMQ=$$release \
			cargo test --locked --workspace --test e2e -- --test-threads=1 --include-ignored brokers::; \
	done
	cargo test --locked --workspace --test e2e -- --test-threads=1 --include-ignored rocketmq::

test-install: ## Install the last commit from git and from the archive, and build an application on the SDK
	scripts/check-install

dist: ## Build the release archive, in target/dist
	@scripts/install cc
	cargo build --locked --release --package tandem
	rm -rf $(DIST) && mkdir -p $(DIST)
	name=tandem-$$($(RELEASE)/tandem --version | cut -d' ' -f2)-linux-$$(uname -m) && mkdir $(DIST)/$$name && \
		cp -r $(RELEASE)/tandem README.md deploy docs examples $(DIST)/$$name/ && \
		cp -r --parents proto/tandem $(DIST)/$$name/ && \
		cd $(DIST) && tar --create --gzip --owner=0 --group=0 --remove-files --file $$name.tar.gz $$name && \
		sha256sum $$name.tar.gz | tee $$name.tar.gz.sha256

lint: ## Check the format, clippy, the .proto files and the scripts
	@scripts/install cc buf linters
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cd proto && ../.tools/buf/bin/buf lint
	.tools/linters/bin/shellcheck scripts/install scripts/check-install .ci/run tests/clients/run
	.tools/linters/bin/ruff check --no-cache chaos examples tests/clients/pika
	.tools/linters/bin/ruff format --no-cache --check chaos examples tests/clients/pika
	.tools/linters/bin/mypy --strict --cache-dir=/dev/null chaos/*.py examples/python/*.py tests/clients/pika/main.py

bench: brokers ## Measure Tandem beside etcd and HAProxy, as root (about an hour; PARTS picks some)
	@scripts/install haproxy etcd network python
	cargo build --locked --workspace --bins --release
	@$(RELEASE)/tandem-lab --tandem $(RELEASE)/tandem bench --json $(dir $(RELEASE))bench.json

soak: brokers ## Make faults for 30 minutes, and see that nothing grows (SOAK_SECONDS sets another time)
	cargo build --locked --workspace --bins --release
	@$(RELEASE)/tandem-lab --tandem $(RELEASE)/tandem bench --parts soak --json $(dir $(RELEASE))soak.json

chaos: brokers ## Break sites, links and disks, as root (about 10 minutes; SCENARIOS picks some)
	@scripts/install network
	cargo build --locked --workspace --all-targets
	@$(DEBUG)/tandem-lab --tandem $(DEBUG)/tandem chaos --json $(dir $(DEBUG))chaos.json $(SCENARIOS)

simulate: ## Run the simulator on 100,000 seeds (SEEDS sets another number, and SEED picks one)
	@scripts/install cc
	SEEDS=$(or $(SEEDS),100000) cargo test --locked --workspace --release --test simulator

# libFuzzer's coverage needs only flags that stable Rust has. With a target, they spare build scripts.
FUZZ_FLAGS := -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 -Cdebug-assertions \
	-Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-trace-compares
fuzz: ## Fuzz the RocketMQ codec for a minute (FUZZ_SECONDS sets another time)
	@scripts/install cc
	CARGO_PROFILE_RELEASE_LTO=false RUSTFLAGS="$(FUZZ_FLAGS)" cargo run --locked --release --target host-tuple --package tandem-remoting \
		--features fuzz,libfuzzer-sys/link_libfuzzer --example fuzz -- -max_total_time=$(or $(FUZZ_SECONDS),60)

brokers:
	@scripts/install cc $(addprefix rabbitmq-,$(RABBITMQ))
