// A plain amqplib app. Its commands and output are described in ../main.rs.
import { setTimeout as sleep } from "node:timers/promises";
import amqp from "amqplib";

const { AMQP_URL = "", QUEUE = "" } = process.env;
const PADDING = "x".repeat(16_000);

/** @param {string} body */
async function handle(body) {
  console.log("got", body);
  if (body.startsWith("poison")) throw new Error(body);
  if (body.startsWith("crash")) process.kill(process.pid, "SIGKILL");
  if (body.startsWith("slow")) await sleep(200);
  console.log("done", body);
}

/** @param {amqp.ChannelModel} connection @param {string[]} bodies */
async function send(connection, bodies) {
  const channel = await connection.createConfirmChannel();
  for (const body of bodies) channel.sendToQueue(QUEUE, Buffer.from(body));
  await channel.waitForConfirms();
}

/** @param {amqp.ChannelModel} connection */
async function work(connection) {
  const terminated = new Promise((resolve) => process.once("SIGTERM", resolve));
  const channel = await connection.createChannel();
  let working = Promise.resolve();
  let stopping = false;
  await channel.prefetch(10);
  await channel.consume(QUEUE, (message) => {
    working = working.then(async () => {
      if (stopping || !message) return;
      await handle(message.content.toString()).then(
        () => channel.ack(message),
        () => channel.nack(message),
      );
    });
  });
  await terminated;
  // As most amqplib apps do, this closes with messages prefetched, and without a cancel.
  stopping = true;
  await working;
  await channel.close();
}

/** @param {amqp.ChannelModel} connection @param {boolean} confirms */
async function flood(connection, confirms) {
  /** @type {amqp.Channel | amqp.ConfirmChannel | undefined} */
  let channel;
  for (let number = 0; ; number++) {
    await sleep(10);
    let step = "open";
    try {
      if (!channel) {
        channel = await (confirms ? connection.createConfirmChannel() : connection.createChannel());
        // Without this listener a channel close is an uncaught exception.
        channel.on("error", (error) => console.log("closed", String(error)));
        channel.on("close", () => (channel = undefined));
      }
      step = "publish";
      channel.sendToQueue(QUEUE, Buffer.from(`${number} ${PADDING}`));
      if (confirms && "waitForConfirms" in channel) await channel.waitForConfirms();
      console.log(`sent ${number}`);
    } catch (error) {
      console.log(`${step}-failed`, String(error));
    }
  }
}

const [command, ...rest] = process.argv.slice(2);
const connection = await amqp.connect(AMQP_URL);
if (command === "send") await send(connection, rest);
else if (command === "work") await work(connection);
else await flood(connection, rest[0] === "confirms");
await connection.close();
