# The RabbitMQ release to use: 3.10 (Debian's), 4.2 (conda-forge's), or 4.2-strict, which denies what
# 4.3 denies by default. `make test` takes several.
RABBITMQ ?= 3.10
export RABBITMQ

DEBUG := $(or $(CARGO_TARGET_DIR),target)/debug
RELEASE := $(or $(CARGO_TARGET_DIR),target)/release

DIST := $(dir $(RELEASE))dist

.PHONY: help demo demo-rocketmq play check test test-quick test-rabbitmq test-rocketmq test-long test-manual test-install \
	dist lint bench soak chaos simulate fuzz brokers built
# Targets run one at a time, since a test that ran beside a compiler or a JVM would miss its timers.
.NOTPARALLEL:

help: ## Show this
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

demo: brokers ## Show a failover, the return and a recovery, on real brokers
	cargo build --locked --workspace --bins
	@$(DEBUG)/tandem-lab --tandem $(DEBUG)/tandem demo

demo-rocketmq: ## Take a RocketMQ cluster from three brokers to two, under load
	@scripts/install cc rocketmq
	cargo build --locked --workspace --bins
	@$(DEBUG)/tandem-lab --tandem $(DEBUG)/tandem demo-rocketmq

play: brokers ## Leave the demo's set-up running until Ctrl-C
	cargo build --locked --workspace --bins
	@$(DEBUG)/tandem-lab --tandem $(DEBUG)/tandem play

check: lint test-quick ## Run the lint, and the tests that need no broker

test: test-quick test-rabbitmq test-rocketmq ## Run every test but the longest

test-quick: built
	@scripts/install python promtool prometheus helm systemd
	cargo test --locked --workspace -- --test-threads=2 --skip=brokers:: --skip=rocketmq::

# Tests with brokers mostly wait, so two tests or groups of scenes run at a time. One that keeps both cores
# busy has `heavy_` in its name, and runs alone. If RABBITMQ names several releases, the first gets every test.
# The others get only those in REPEATED, which depend most on the release.
TESTS := cargo test --locked --workspace --tests --
BROKER_JOBS ?= 2
REPEATED := brokers::day_two::one_cluster brokers::failover::each_fault brokers::federation brokers::estate \
	brokers::protected brokers::identity
# These wait for many restarts of brokers.
LONG := brokers::three_brokers::
test-rabbitmq: brokers built ## Run only the tests with RabbitMQ
	@scripts/install python clients chromium slapd rabbitmq-3.10 rabbitmq-4.2
	@set -e; names=brokers::; for release in $(RABBITMQ); do \
		echo "RabbitMQ $$release: $$names"; \
		export RABBITMQ=$$release; \
		$(TESTS) --test-threads=$(BROKER_JOBS) --skip=heavy_ $$names; \
		heavy=$$($(TESTS) --list --skip=$(LONG) $$names 2>/dev/null | sed -n '/heavy_/s/: test$$//p'); \
		[ -z "$$heavy" ] || $(TESTS) --test-threads=1 --exact $$heavy; \
		names="$(REPEATED)"; \
	done

test-long: brokers built ## Run the tests that restart each of three brokers in turn (about 7 minutes)
	$(TESTS) --test-threads=1 $(LONG)

test-rocketmq: built ## Run only the tests with RocketMQ (ROCKETMQ=5.5.1 picks that release)
	@scripts/install rocketmq chromium
	$(TESTS) --test-threads=$(BROKER_JOBS) rocketmq::

test-manual: ## Build the programs of the release's manual against today's crates and .proto files
	@scripts/install cc python
	scripts/check-manual

test-install: ## Install the last commit from git and from the archive, and build an application on the SDK
	scripts/check-install

dist: ## Build the release archive, in target/dist
	@scripts/install cc
	cargo build --locked --release --package tandem
	rm -rf $(DIST) && mkdir -p $(DIST)
	name=tandem-$$($(RELEASE)/tandem --version | cut -d' ' -f2)-linux-$$(uname -m) && mkdir $(DIST)/$$name && \
		cp -r $(RELEASE)/tandem README.md CHANGELOG.md deploy docs examples $(DIST)/$$name/ && \
		cp -r --parents proto/tandem $(DIST)/$$name/ && \
		cd $(DIST) && tar --create --gzip --owner=0 --group=0 --remove-files --file $$name.tar.gz $$name && \
		sha256sum $$name.tar.gz | tee $$name.tar.gz.sha256

lint: ## Check the format, clippy, the licences, the .proto files, the scripts and the test clients
	@scripts/install cc buf cargo-deny linters clients
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	.tools/cargo-deny/bin/cargo-deny --locked check bans licenses sources
	cd proto && ../.tools/buf/bin/buf lint
	scripts/check-protos
	.tools/linters/bin/shellcheck scripts/* .ci/run tests/clients/run
	.tools/linters/bin/ruff check --no-cache chaos examples tests/clients/pika tests/clients/celery
	.tools/linters/bin/ruff format --no-cache --check chaos examples tests/clients/pika tests/clients/celery
	.tools/linters/bin/mypy --strict --cache-dir=/dev/null chaos/*.py examples/python/*.py tests/clients/pika/main.py
	.tools/linters/bin/mypy --strict --cache-dir=/dev/null --disable-error-code=import-not-found tests/clients/celery/main.py
	tests/clients/run lint

bench: brokers ## Measure Tandem beside etcd and HAProxy, as root (about an hour; PARTS picks some)
	@scripts/install haproxy etcd network python rocketmq
	cargo build --locked --workspace --bins --release
	@$(RELEASE)/tandem-lab --tandem $(RELEASE)/tandem bench --json $(dir $(RELEASE))bench.json

soak: brokers ## Make faults for 30 minutes, and see that nothing grows (SOAK_SECONDS sets another time)
	cargo build --locked --workspace --bins --release
	@$(RELEASE)/tandem-lab --tandem $(RELEASE)/tandem bench --parts soak --json $(dir $(RELEASE))soak.json

chaos: brokers ## Break sites, links and disks, as root (about 10 minutes; SCENARIOS picks some)
	@scripts/install network systemd
	cargo build --locked --workspace --all-targets
	@$(DEBUG)/tandem-lab --tandem $(DEBUG)/tandem chaos --json $(dir $(DEBUG))chaos.json $(SCENARIOS)

simulate: ## Run the simulator on 100,000 seeds (SEEDS sets another number, and SEED picks one)
	@scripts/install cc
	SEEDS=$(or $(SEEDS),100000) cargo test --locked --workspace --release --test simulator

# libFuzzer's coverage needs only flags that stable Rust has. `--target` keeps them off build scripts.
FUZZ_FLAGS := -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 -Cdebug-assertions \
	-Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-trace-compares
fuzz: ## Fuzz the RocketMQ codec for a minute (FUZZ_SECONDS sets another time)
	@scripts/install cc
	CARGO_PROFILE_RELEASE_LTO=false RUSTFLAGS="$(FUZZ_FLAGS)" cargo run --locked --release --target host-tuple --package tandem-remoting \
		--features fuzz,libfuzzer-sys/link_libfuzzer --example fuzz -- -max_total_time=$(or $(FUZZ_SECONDS),60)

brokers:
	@scripts/install cc $(addprefix rabbitmq-,$(RABBITMQ))

# The released binary, for upgrade tests, is built second, since it reuses the workspace's dependencies.
built:
	@scripts/install cc
	cargo build --locked --workspace --all-targets
	@scripts/install release-1
