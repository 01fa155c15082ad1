// The test program on amqplib. See ../run for its modes.

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import amqp from "amqplib";

/** @import { Channel, ChannelModel, ConfirmChannel, Message, Options } from "amqplib" */

const [mode, url] = process.argv.slice(2);
const PREFIX = `amqplib-${randomUUID()}`;
const MISSING = `${PREFIX}.missing`;
const REPLY_TO = "amq.rabbitmq.reply-to";

/** @type {(name: string, result: unknown, expected: unknown) => void} */
function check(name, result, expected) {
  console.log(`${name}: ${JSON.stringify(result)}`);
  if (!isDeepStrictEqual(result, expected)) {
    throw new Error(`${name}: expected ${JSON.stringify(expected)}`);
  }
}

/** @param {() => unknown} condition */
async function wait(condition, seconds = 20) {
  const deadline = performance.now() + seconds * 1000;
  while (!(await condition())) {
    if (performance.now() > deadline) throw new Error(`timed out: ${condition}`);
    await sleep(10);
  }
}

/** @type {(channel: Channel, name: string, args?: object) => Promise<string>} */
const declare = async (channel, name, args) =>
  (await channel.assertQueue(`${PREFIX}.${name}`, { durable: true, arguments: args })).queue;

/** @type {(channel: Channel, queue: string) => Promise<number>} */
const depth = async (channel, queue) => (await channel.checkQueue(queue)).messageCount;

/** @type {(message: Message | false) => string | false} */
const text = (message) => message && message.content.toString();

/** @type {(channel: Channel, queue: string, noAck: boolean) => Promise<Message[]>} */
async function consume(channel, queue, noAck) {
  /** @type {Message[]} */
  const arrived = [];
  await channel.consume(queue, (message) => message && arrived.push(message), { noAck });
  return arrived;
}

/** @type {(c: ConfirmChannel, queue: string, body: string, o?: Options.Publish) => Promise<string>} */
const publish = (channel, queue, body, options) =>
  new Promise((resolve) =>
    channel.sendToQueue(queue, Buffer.from(body), options, (e) => resolve(e?.message ?? "ack")),
  );

/** @type {Record<string, (channel: ConfirmChannel, connection: ChannelModel) => Promise<void>>} */
const SCENARIOS = {
  async confirms(channel) {
    const limit = { "x-max-length": 1, "x-overflow": "reject-publish" };
    const queue = await declare(channel, "confirms", limit);
    check("confirm", await publish(channel, queue, "m"), "ack");
    check("full queue", await publish(channel, queue, "m"), "message nacked");
    let code;
    channel.on("return", ({ fields }) => (code = Reflect.get(fields, "replyCode")));
    const confirm = await publish(channel, MISSING, "m", { mandatory: true });
    check("mandatory", [code, confirm], [312, "ack"]);
    await channel.deleteQueue(queue);
  },

  async get(channel, connection) {
    const queue = await declare(channel, "get");
    check("get empty", await channel.get(queue), false);
    await publish(channel, queue, "m");
    const first = await channel.get(queue);
    check("get", [text(first), first && first.fields.redelivered], ["m", false]);
    if (first) channel.reject(first, true);
    await wait(() => depth(channel, queue));
    const second = await channel.get(queue);
    check("get after reject", [text(second), second && second.fields.redelivered], ["m", true]);
    if (second) channel.ack(second);
    // Closing would put the message back if the ack had been lost.
    await channel.close();
    const other = await connection.createChannel();
    check("get after ack", await other.get(queue), false);
    await other.deleteQueue(queue);
  },

  async prefetch(channel) {
    const queue = await declare(channel, "prefetch");
    for (let i = 0; i < 5; i++) await publish(channel, queue, "m");
    await channel.prefetch(2);
    const arrived = await consume(channel, queue, false);
    /** @param {number} count */
    const settled = async (count) => {
      await wait(() => arrived.length >= count);
      const waiting = await depth(channel, queue);
      return `${arrived.length} arrived, ${waiting} waiting`;
    };
    check("prefetch", await settled(2), "2 arrived, 3 waiting");
    channel.ack(arrived[1], true);
    check("prefetch after ack", await settled(4), "4 arrived, 1 waiting");
    await channel.deleteQueue(queue);
  },

  async transactions(_, connection) {
    const channel = await connection.createChannel();
    const queue = await declare(channel, "transactions");
    // amqplib has no API for transactions, but its codec knows them. Each reply is the next method.
    /** @param {number} method */
    const tx = (method) => {
      const id = (90 << 16) | method;
      return Reflect.get(channel, "rpc").call(channel, id, {}, id + 1);
    };
    const [SELECT, COMMIT, ROLLBACK] = [10, 20, 30];
    await tx(SELECT);
    channel.sendToQueue(queue, Buffer.from("dropped"));
    await tx(ROLLBACK);
    check("rollback", await depth(channel, queue), 0);
    channel.sendToQueue(queue, Buffer.from("kept"));
    check("before commit", await depth(channel, queue), 0);
    await tx(COMMIT);
    check("commit", text(await channel.get(queue, { noAck: true })), "kept");
    await channel.deleteQueue(queue);
  },

  async cancel(channel, connection) {
    const queue = await declare(channel, "cancel");
    let cancelled = false;
    await channel.consume(queue, (message) => (cancelled = message === null));
    await (await connection.createChannel()).deleteQueue(queue);
    await wait(() => cancelled);
    check("cancel notice", cancelled, true);
  },

  async directReply(channel) {
    const queue = await declare(channel, "requests");
    const replies = await consume(channel, REPLY_TO, true);
    const connection = await amqp.connect(url);
    const server = await connection.createChannel();
    const requests = await consume(server, queue, true);
    await publish(channel, queue, "ping", { replyTo: REPLY_TO });
    await wait(() => requests.length);
    server.sendToQueue(requests[0].properties.replyTo, Buffer.from("pong"));
    await wait(() => replies.length);
    check("direct reply-to", [...requests, ...replies].map(text), ["ping", "pong"]);
    await connection.close();
    await channel.deleteQueue(queue);
  },

  async fanOut(channel) {
    const { exchange } = await channel.assertExchange(`${PREFIX}.fanout`, "fanout");
    /** @type {Message[][]} */
    const inboxes = [];
    for (let i = 0; i < 2; i++) {
      const { queue } = await channel.assertQueue("", { exclusive: true, durable: false });
      await channel.bindQueue(queue, exchange, "");
      inboxes.push(await consume(channel, queue, true));
    }
    channel.publish(exchange, "", Buffer.from("all"));
    await wait(() => inboxes.every((inbox) => inbox.length));
    check("fan-out", inboxes.flat().map(text), ["all", "all"]);
    await channel.deleteExchange(exchange);
  },

  async content(channel) {
    const queue = await declare(channel, "content");
    const body = Buffer.from(Array.from({ length: 300 * 1024 }, (_, i) => i % 251));
    const sent = {
      contentType: "application/octet-stream",
      contentEncoding: "identity",
      headers: { flag: true, list: [1, "two"], table: { n: 2 ** 40 }, text: "a" },
      deliveryMode: 2,
      priority: 3,
      correlationId: "correlation",
      replyTo: "reply",
      expiration: "600000",
      messageId: "message",
      timestamp: 1_700_000_000,
      type: "type",
      appId: "app",
    };
    const arrived = await consume(channel, queue, true);
    channel.sendToQueue(queue, body, sent);
    await wait(() => arrived.length);
    // Going through JSON drops the properties that are undefined.
    check("properties", JSON.parse(JSON.stringify(arrived[0].properties)), sent);
    check("large body intact", arrived[0].content.equals(body), true);
    await channel.deleteQueue(queue);
  },

  async errors(channel, connection) {
    const queue = await declare(channel, "errors");
    /** @type {(name: string, code: number, act: (channel: Channel) => unknown) => Promise<void>} */
    const fails = async (name, code, act) => {
      const doomed = await connection.createChannel();
      const failure = once(doomed, "error", { signal: AbortSignal.timeout(20_000) });
      // A call that is refused rejects with what the event says as well.
      await Promise.allSettled([act(doomed)]);
      const [error] = await failure;
      check(name, error.code, code);
      console.log(`${name} text: ${error.message.replaceAll(PREFIX, "PREFIX")}`);
    };
    const unknown = /** @type {Message} */ ({ fields: { deliveryTag: 99 } });
    await fails("passive declare", 404, (c) => depth(c, MISSING));
    await fails("inequivalent", 406, (c) => declare(c, "errors", { "x-max-length": 1 }));
    await fails("missing exchange", 404, (c) => c.publish(MISSING, "", Buffer.from("m")));
    await fails("unknown delivery tag", 406, (c) => c.ack(unknown));
    await channel.deleteQueue(queue);
  },

  async wrongPassword() {
    const wrong = new URL(url);
    wrong.password = "wrong";
    const result = await amqp.connect(wrong.href).then(
      () => "accepted",
      // The proxy refuses a login one step later than a broker, where amqplib gives no code.
      (error) => (/\b403 \(|got <ConnectionClose/.test(error.message) ? "refused" : error.message),
    );
    check("wrong password", result, "refused");
  },
};

async function scenarios() {
  for (const scenario of Object.values(SCENARIOS)) {
    const connection = await amqp.connect(url);
    await scenario(await connection.createConfirmChannel(), connection);
    await connection.close();
  }
}

async function failover() {
  const [confirmed, consumed] = [new Set(), new Set()];
  let [deliveries, errors, last, longestGap] = [0, 0, 0, 0];
  let finished = false;
  const lost = () => [...confirmed].filter((number) => !consumed.has(number)).length;
  /** @param {unknown} error */
  const fail = (error) => {
    errors++;
    console.error(error);
  };

  async function work() {
    const connection = await amqp.connect(url, { noDelay: true });
    /** @type {<T extends NodeJS.EventEmitter>(emitter: T, name: string) => T} */
    const watch = (emitter, name) =>
      emitter.on("error", fail).on("close", () => finished || fail(`the ${name} was closed`));
    watch(connection, "connection");
    const publisher = watch(await connection.createConfirmChannel(), "publisher's channel");
    const consumer = watch(await connection.createChannel(), "consumer's channel");
    const queue = await declare(publisher, "failover", { "x-queue-type": "classic" });
    await consumer.prefetch(20);
    const { consumerTag } = await consumer.consume(queue, (message) => {
      if (!message) return fail("the consumer was cancelled");
      const now = performance.now();
      longestGap = Math.max(longestGap, now - (last || now));
      last = now;
      deliveries++;
      consumed.add(Number(text(message)));
      consumer.ack(message);
    });
    for (let number = 0; number === 0 || !process.stdin.readableEnded; number++) {
      const result = await publish(publisher, queue, `${number}`, { persistent: true });
      if (result === "ack") confirmed.add(number);
      else fail(result);
      if (number === 0) {
        await wait(() => confirmed.size && consumed.size);
        console.log("ready");
      }
      await sleep(20);
    }
    await wait(() => lost() === 0, 60).catch(fail);
    await consumer.cancel(consumerTag);
    await publisher.deleteQueue(queue);
    finished = true;
    await connection.close();
  }

  process.on("uncaughtException", fail);
  const working = work().catch(fail);
  await once(process.stdin.resume(), "end");
  await Promise.race([working, sleep(90_000).then(() => fail("timed out"))]);
  const report = {
    confirmed: confirmed.size,
    lost: lost(),
    duplicated: deliveries - consumed.size,
    errors,
    longest_gap_ms: Math.round(longestGap),
  };
  process.stdout.write(`${JSON.stringify(report)}\n`, () => process.exit());
}

await (mode === "failover" ? failover() : scenarios());
