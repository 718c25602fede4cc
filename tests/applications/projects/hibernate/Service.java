import static java.nio.charset.StandardCharsets.UTF_8;

import jakarta.persistence.LockModeType;
import jakarta.persistence.OptimisticLockException;
import java.io.*;
import java.nio.file.*;
import java.util.*;
import java.util.function.*;
import java.util.logging.LogManager;
import java.util.regex.Pattern;
import org.hibernate.*;
import org.hibernate.cfg.Configuration;

/** What the league does with its players. The deploy leaves this file as it is. */
public class Service {
    static final boolean SIX = Version.getVersionString().startsWith("6.");
    static SessionFactory factory;

    /** Each request and each reply is a line of words between tabs, where \N is null. */
    public static void main(String[] unused) throws IOException {
        LogManager.getLogManager().reset();
        var requests = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var replies = new PrintStream(System.out, true, UTF_8);
        for (String line; (line = requests.readLine()) != null; ) {
            var words = Arrays.stream(line.split("\t", -1)).map(it -> it.equals("\\N") ? null : it);
            try {
                var reply = new StringBuilder("ok");
                for (String word : answer(words.toArray(String[]::new))) {
                    reply.append('\t').append(word == null ? "\\N" : word);
                }
                replies.println(reply);
            } catch (RuntimeException | AssertionError error) {
                replies.println("failed\t" + trace(error).replace('\n', '\t'));
            }
        }
    }

    static List<String> answer(String[] words) {
        if (factory == null) {
            factory = new Configuration()
                    .addAnnotatedClass(Player.class)
                    .addAnnotatedClass(Team.class)
                    .setProperty("hibernate.connection.url", System.getenv("DATABASE_URL"))
                    .setProperty("hibernate.hbm2ddl.auto", "validate")
                    .setProperty("hibernate.jdbc.batch_size", "10")
                    .buildSessionFactory();
        }
        switch (words[0]) {
            case "put" -> put(words[1], words[2]);
            case "resave" -> change(words[1], player -> player.score++);
            case "bulk_put" -> bulkPut(words);
            case "everyday" -> everyday(words[1]);
            case "advanced" -> advanced(words[1]);
            case "rows" -> rows(words[1]);
            case "emails" -> { return emails(words[1]); }
            case "index_scans" -> { return List.of(indexScans(words[1], words[2])); }
            default -> throw new AssertionError(words[0]);
        }
        return List.of();
    }

    static void put(String name, String email) {
        factory.inTransaction(session -> {
            Player player = session.find(Player.class, name);
            if (player == null) {
                session.persist(player(name, email, null));
            } else {
                player.email = email;
            }
        });
    }

    static void bulkPut(String... words) {
        factory.inTransaction(session -> {
            for (int n = 1; n < words.length; n += 2) {
                session.createMutationQuery(manual("update"))
                        .setParameter("name", words[n])
                        .setParameter("email", words[n + 1])
                        .executeUpdate();
            }
        });
    }

    static List<String> emails(String prefix) {
        var words = new ArrayList<String>();
        for (Player player : players("from Player where name like :it", prefix + "%")) {
            words.addAll(Arrays.asList(player.name, player.email));
        }
        return words;
    }

    static void everyday(String tag) {
        var team = new Team();
        factory.inTransaction(session -> {
            session.persist(team);
            session.persist(player(tag + " ann", "ann@é.example", team));
            session.persist(player(tag + " bob", "100%s'?\\@b", team));
        });
        var both = List.of("ann@é.example", "100%s'?\\@b");
        var mates = "select m from Player p join p.team t join t.players m where p.name = :it order by m.name";
        same(players(mates, tag + " ann").stream().map(it -> it.email).toList(), both);
        factory.inTransaction(session -> {
            var players = session.createSelectionQuery("from Team t join fetch t.players where t.id = :id", Team.class)
                    .setParameter("id", team.id)
                    .getSingleResult()
                    .players;
            players.forEach(it -> it.email = it.email.startsWith("ann") ? null : "");
        });
        same(stored(tag + " ann"), null);
        same(stored(tag + " bob"), "");
        factory.inTransaction(session -> session.remove(session.find(Team.class, team.id)));
    }

    /** What needs the new column. */
    static void advanced(String tag) {
        put(tag, "a");
        bulkPut("bulk_put", tag, tag + "@x");
        same(search(tag + "@X"), List.of(tag));
        factory.inTransaction(session -> session.remove(session.find(Player.class, tag)));
    }

    /** Each check takes a row of its own, which the old version wrote. */
    static void rows(String prefix) {
        List<BiConsumer<String, String>> checks = List.of(
                Service::loads, Service::savesAnotherAttribute, Service::erases, Service::merges,
                Service::mergesAnErasure, Service::updatesByCriteria, Service::updatesWithoutState,
                Service::keepsALongValue, Service::assignsNull, Service::failsWhereItIsBypassed,
                Service::upserts, Service::locksAndRefreshes, Service::fetchesAPage);
        for (int n = 0; n < checks.size(); n++) {
            checks.get(n).accept(prefix + " " + n, prefix + " " + n + "@x");
        }
    }

    static void loads(String name, String email) {
        same(stored(name), email);
        same(search(email.toUpperCase()), List.of(name));
        same(players("from Player where email = :it order by email", email).get(0).name, name);
        factory.inTransaction(session -> {
            var query = session.createNativeQuery(manual("SELECT"), Player.class);
            same(query.setParameter("email", email).getSingleResult().email, email);
            same(session.isDirty(), false);
            var builder = session.getCriteriaBuilder();
            var criteria = builder.createQuery(String.class);
            var player = criteria.from(Player.class);
            criteria.select(player.get("email")).where(builder.equal(player.get("email"), email));
            same(session.createQuery(criteria).getResultList(), List.of(email));
        });
    }

    static void savesAnotherAttribute(String name, String email) {
        change(name, player -> player.score++);
        same(stored(name), email);
    }

    static void erases(String name, String email) {
        change(name, player -> player.email = null);
        same(stored(name), null);
    }

    static void merges(String name, String email) {
        Player detached = find(name);
        detached.score++;
        factory.inTransaction(session -> session.merge(detached));
        detached.email = null;
        fails(OptimisticLockException.class.getName(), session -> session.merge(detached));
        same(stored(name), email);
    }

    static void mergesAnErasure(String name, String email) {
        Player detached = find(name);
        detached.email = null;
        factory.inTransaction(session -> session.merge(detached));
        same(stored(name), null);
    }

    static void updatesByCriteria(String name, String email) {
        factory.inTransaction(session -> {
            var builder = session.getCriteriaBuilder();
            var update = builder.createCriteriaUpdate(Player.class);
            var player = update.from(Player.class);
            var upper = builder.upper(player.get("email"));
            var sealed = builder.function("aegis_encrypt", String.class, upper, builder.literal("pii"));
            update.set(player.<String>get("email"), sealed);
            update.where(builder.equal(player.get("name"), name));
            session.createMutationQuery(update).executeUpdate();
        });
        same(stored(name), email.toUpperCase());
    }

    static void updatesWithoutState(String name, String email) {
        factory.inStatelessTransaction(session -> session.update(session.get(Player.class, name)));
        same(stored(name), email);
    }

    static void upserts(String name, String email) {
        for (String value : Arrays.asList(null, email)) {
            Player player = find(name);
            player.email = value;
            Runnable upsert = () -> factory.inStatelessTransaction(session -> session.upsert(player));
            if (SIX) {
                fails("is of type bytea", unused -> upsert.run());
            } else {
                upsert.run();
            }
            same(stored(name), SIX ? email : value);
        }
    }

    static void locksAndRefreshes(String name, String email) {
        factory.inTransaction(session -> {
            Player player = session.find(Player.class, name, LockModeType.PESSIMISTIC_WRITE);
            player.email = null;
            session.refresh(player);
            player.score++;
        });
        same(stored(name), email);
    }

    /** Hibernate 7.4 would move the players into a subquery, whose rows have no reader. */
    static void fetchesAPage(String name, String email) {
        var hql = "from Player p left join fetch p.team t left join fetch t.players where p.name = :it";
        if (!SIX) {
            fails("cannot cast type record to players", session -> session
                    .createSelectionQuery(hql, Player.class).setParameter("it", name).setMaxResults(1).list());
        }
        factory.inTransaction(session -> {
            var query = session.createSelectionQuery(hql, Player.class).setParameter("it", name);
            query.setHint("org.hibernate.limitInMemory", true).setMaxResults(1);
            same(query.getSingleResult().email, email);
        });
    }

    static void keepsALongValue(String name, String email) {
        bulkPut("bulk_put", name, email.repeat(500));
        same(stored(name), email.repeat(500));
    }

    static void assignsNull(String name, String email) {
        factory.inTransaction(session -> update(session, "null", name));
        same(stored(name), null);
    }

    static void failsWhereItIsBypassed(String name, String email) {
        // Its text differs each time, since a prepared SELECT * does not outlive the drop.
        var star = "SELECT * FROM players WHERE name = '" + name + "'";
        fails("selects a sealed column", session -> session.createNativeQuery(star, Player.class).list());
        fails("is of type bytea", session -> update(session, ":name", name));
        fails("not AEGIS ciphertext|violates check", session -> update(session, "'plain'", name));
        same(stored(name), email);
    }

    /** How often the search scanned the index. */
    static String indexScans(String index, String email) {
        return factory.fromTransaction(session -> {
            session.createNativeMutationQuery("SET LOCAL enable_seqscan = off").executeUpdate();
            var sql = "SELECT pg_stat_get_xact_numscans(to_regclass(:index))";
            var scans = session.createNativeQuery(sql, Long.class).setParameter("index", index);
            long before = scans.getSingleResult();
            same(search(session, email).size(), 1);
            return Long.toString(scans.getSingleResult() - before);
        });
    }

    static List<String> search(String email) {
        return factory.fromTransaction(session -> search(session, email));
    }

    static List<String> search(Session session, String email) {
        var query = session.createSelectionQuery(manual("from"), Player.class);
        return query.setParameter("email", email).list().stream().map(it -> it.name).toList();
    }

    /** The manual's query that begins with this word. The test writes each to a file. */
    static String manual(String word) {
        try {
            return Files.readString(Path.of(word + ".query"));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static void update(Session session, String value, String name) {
        session.createMutationQuery("update Player set email = " + value + " where name = :name")
                .setParameter("name", name)
                .executeUpdate();
    }

    static Player player(String name, String email, Team team) {
        var player = new Player();
        player.name = name;
        player.email = email;
        player.team = team;
        return player;
    }

    static List<Player> players(String query, String value) {
        return factory.fromTransaction(
                session -> session.createSelectionQuery(query, Player.class).setParameter("it", value).list());
    }

    static Player find(String name) {
        return factory.fromTransaction(session -> session.find(Player.class, name));
    }

    static String stored(String name) {
        return find(name).email;
    }

    static void change(String name, Consumer<Player> edit) {
        factory.inTransaction(session -> edit.accept(session.find(Player.class, name)));
    }

    static void same(Object found, Object expected) {
        if (!Objects.equals(found, expected)) {
            throw new AssertionError("found " + found + ", not " + expected);
        }
    }

    static void fails(String message, Consumer<Session> work) {
        try {
            factory.inTransaction(work);
        } catch (RuntimeException error) {
            if (Pattern.compile(message).matcher(trace(error)).find()) {
                return;
            }
            throw error;
        }
        throw new AssertionError("it did not fail with " + message);
    }

    static String trace(Throwable error) {
        var text = new StringWriter();
        error.printStackTrace(new PrintWriter(text));
        return text.toString();
    }
}
