import org.flywaydb.core.Flyway;

/** Runs a folder of migrations with Flyway's default settings. */
public class Migrate {
    public static void main(String[] args) {
        Flyway.configure().dataSource(args[0], args[1], args[2]).locations("filesystem:" + args[3])
            .baselineOnMigrate(true).baselineVersion("0").load().migrate();
    }
}
