import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.DefaultConsumer;
import com.rabbitmq.client.Envelope;
import com.rabbitmq.client.ShutdownSignalException;
import java.io.IOException;
import java.util.List;
import java.util.concurrent.CountDownLatch;

/** A plain app on RabbitMQ's Java client. Its commands and output are described in ../main.rs. */
final class App {
    private static final String QUEUE = System.getenv("QUEUE");
    private static final String PADDING = "x".repeat(16_000);

    private App() {}

    public static void main(String[] arguments) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(System.getenv("AMQP_URL"));
        Connection connection = factory.newConnection();
        switch (arguments[0]) {
            case "send" -> send(connection, List.of(arguments).subList(1, arguments.length));
            case "work" -> work(connection);
            default -> flood(connection, arguments[1].equals("confirms"));
        }
    }

    private static void send(Connection connection, List<String> bodies) throws Exception {
        try (connection) {
            Channel channel = connection.createChannel();
            channel.confirmSelect();
            for (String body : bodies) {
                channel.basicPublish("", QUEUE, null, body.getBytes(UTF_8));
            }
            channel.waitForConfirmsOrDie();
        }
    }

    private static void handle(String body) throws InterruptedException {
        System.out.println("got " + body);
        if (body.startsWith("poison")) {
            throw new IllegalArgumentException(body);
        } else if (body.startsWith("crash")) {
            Runtime.getRuntime().halt(1);
        } else if (body.startsWith("slow")) {
            Thread.sleep(200);
        }
        System.out.println("done " + body);
    }

    /** Settles as Spring AMQP does: with `multiple`, and on shutdown a cancel and then a requeue. */
    private static final class Worker extends DefaultConsumer {
        private final CountDownLatch cancelled = new CountDownLatch(1);
        private volatile boolean stopping;

        Worker(Channel channel) {
            super(channel);
        }

        @Override
        public void handleDelivery(String tag, Envelope envelope, AMQP.BasicProperties properties, byte[] body)
                throws IOException {
            if (stopping) {
                return;
            }
            try {
                handle(new String(body, UTF_8));
                getChannel().basicAck(envelope.getDeliveryTag(), true);
            } catch (IllegalArgumentException | InterruptedException error) {
                getChannel().basicNack(envelope.getDeliveryTag(), true, true);
            }
        }

        @Override
        public void handleCancelOk(String tag) {
            cancelled.countDown();
        }

        void stop() {
            stopping = true;
            try {
                getChannel().basicCancel(getConsumerTag());
                cancelled.await();
                getChannel().basicNack(0, true, true);
                getChannel().getConnection().close();
            } catch (IOException | InterruptedException error) {
                throw new IllegalStateException(error);
            }
            // The JVM would otherwise report the signal, and hide whether the close was clean.
            Runtime.getRuntime().halt(0);
        }
    }

    private static void work(Connection connection) throws IOException {
        Channel channel = connection.createChannel();
        Worker worker = new Worker(channel);
        Runtime.getRuntime().addShutdownHook(new Thread(worker::stop));
        channel.basicQos(10);
        channel.basicConsume(QUEUE, false, worker);
    }

    private static void flood(Connection connection, boolean confirms) throws InterruptedException {
        Channel channel = null;
        for (int number = 0; ; number++) {
            Thread.sleep(10);
            String step = "open";
            try {
                if (channel == null || !channel.isOpen()) {
                    channel = connection.createChannel();
                    channel.addShutdownListener(cause -> System.out.println("closed " + cause));
                    if (confirms) {
                        channel.confirmSelect();
                    }
                }
                step = "publish";
                channel.basicPublish("", QUEUE, null, (number + " " + PADDING).getBytes(UTF_8));
                if (confirms && !channel.waitForConfirms()) {
                    System.out.println("publish-failed waitForConfirms() returned false");
                } else {
                    System.out.println("sent " + number);
                }
            } catch (IOException | ShutdownSignalException error) {
                System.out.println(step + "-failed " + error + ", caused by " + error.getCause());
            }
        }
    }
}
