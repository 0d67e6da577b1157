import java.net.URI;
import java.util.Locale;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.rabbit.annotation.EnableRabbit;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.config.SimpleRabbitListenerContainerFactory;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;

/**
 * A Spring AMQP service, with default settings: its listener and its template share one connection, and the listener
 * has one thread and a prefetch of 250.
 *
 * <p>It reads {@code AMQP_URL} and {@code QUEUE}. Its arguments are a command, one of {@link Publisher.Confirms}, and
 * the bytes of padding in each message that it publishes.
 *
 * <ul>
 *   <li>{@code relay} has a listener that prints {@code got BODY} and publishes the body.
 *   <li>{@code serve} has {@link RequestThreads} that publish.
 *   <li>{@code serve-and-listen} also has a listener that never publishes. It prints {@code got BODY}, then
 *       {@code done BODY}.
 * </ul>
 */
@Configuration(proxyBeanMethods = false)
@EnableRabbit
final class SpringApp {
    /** Makes 20 jobs a second, as the other frameworks' apps do. */
    private static final long JOB_MILLIS = 50;

    public static void main(String[] arguments) {
        String command = arguments[0];
        Publisher.Confirms confirms = Publisher.Confirms.valueOf(arguments[1].toUpperCase(Locale.ROOT));

        CachingConnectionFactory connections = new CachingConnectionFactory(URI.create(System.getenv("AMQP_URL")));
        Publisher publisher = new Publisher(connections, confirms, Integer.parseInt(arguments[2]));

        AnnotationConfigApplicationContext context = new AnnotationConfigApplicationContext();
        context.register(SpringApp.class);
        context.registerBean(CachingConnectionFactory.class, () -> connections);
        switch (command) {
            case "relay" -> context.registerBean(PublishingListener.class, () -> new PublishingListener(publisher));
            case "serve-and-listen" -> context.registerBean(QuietListener.class, QuietListener::new);
            case "serve" -> {}
            default -> throw new IllegalArgumentException("unknown command: " + command);
        }
        context.refresh();

        if (command.startsWith("serve")) {
            // A running service has its connection already, so no request is timed with the handshake.
            connections.createConnection();
            new RequestThreads(publisher).start();
        }
    }

    @Bean
    RabbitAdmin admin(CachingConnectionFactory connections) {
        return new RabbitAdmin(connections);
    }

    @Bean
    Queue jobs() {
        return new Queue(System.getenv("QUEUE"));
    }

    @Bean
    SimpleRabbitListenerContainerFactory rabbitListenerContainerFactory(CachingConnectionFactory connections) {
        SimpleRabbitListenerContainerFactory factory = new SimpleRabbitListenerContainerFactory();
        factory.setConnectionFactory(connections);
        return factory;
    }

    record PublishingListener(Publisher publisher) {
        @RabbitListener(queues = "${QUEUE}")
        void bill(String body) throws InterruptedException {
            System.out.println("got " + body);
            Thread.sleep(JOB_MILLIS);
            publisher.publish(body);
        }
    }

    record QuietListener() {
        @RabbitListener(queues = "${QUEUE}")
        void bill(String body) throws InterruptedException {
            System.out.println("got " + body);
            Thread.sleep(JOB_MILLIS);
            System.out.println("done " + body);
        }
    }
}
