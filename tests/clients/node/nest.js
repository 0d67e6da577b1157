// A NestJS client that emits events and awaits none. Its command and output are described in ../main.rs.
import "reflect-metadata";
import { setTimeout as sleep } from "node:timers/promises";
import { ClientProxyFactory, Transport } from "@nestjs/microservices";

const { AMQP_URL = "" } = process.env;
const PADDING = "x".repeat(Number(process.argv[3]));

const client = ClientProxyFactory.create({
  transport: Transport.RMQ,
  options: { urls: [AMQP_URL], queue: "results", queueOptions: { durable: true } },
});
await client.connect();

for (let number = 0; ; number++) {
  client.emit("placed", `${number} ${PADDING}`);
  console.log(`sent ${number}`);
  await sleep(50);
}
