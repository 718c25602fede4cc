import java.sql.CallableStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Types;
import org.hibernate.type.descriptor.ValueExtractor;
import org.hibernate.type.descriptor.WrapperOptions;
import org.hibernate.type.descriptor.java.JavaType;
import org.hibernate.type.descriptor.jdbc.BasicExtractor;
import org.hibernate.type.descriptor.jdbc.VarcharJdbcType;

/**
 * Text that refuses to be read from a sealed column.
 *
 * <p>A native query skips the attribute's read expression. It would load the stored bytes, and the
 * next save would store those in place of the value.
 */
public class Plaintext extends VarcharJdbcType {
    private static final String SEALED =
            "This query selects a sealed column. Select its reader under the column's name instead.";

    @Override
    public <X> ValueExtractor<X> getExtractor(JavaType<X> type) {
        return new BasicExtractor<>(type, this) {
            @Override
            protected X doExtract(ResultSet row, int column, WrapperOptions options) throws SQLException {
                if (row.getMetaData().getColumnType(column) == Types.BINARY) {
                    throw new SQLException(SEALED, "42804");
                }
                return type.wrap(row.getString(column), options);
            }

            @Override
            protected X doExtract(CallableStatement call, int index, WrapperOptions options) throws SQLException {
                return type.wrap(call.getString(index), options);
            }

            @Override
            protected X doExtract(CallableStatement call, String name, WrapperOptions options) throws SQLException {
                return type.wrap(call.getString(name), options);
            }
        };
    }
}
